"""Sampling grids: making them, and reading an image through them."""

from __future__ import annotations

import math

from opconform.cases.model import Arguments, Call, Shape
from opconform.specs.base import Param, Spec, flag, integers, optional, tensor, text

ALIGN_CORNERS = Param("align_corners", optional(flag), None)


class GridSpec(Spec):
    def drop_redundant(self, args: Arguments) -> None:
        args["align_corners"] = args["align_corners"] or None

    def independent_axes(self, args: Arguments) -> int:
        return 1


class GridSample(GridSpec):
    def __init__(self) -> None:
        modes = (Param("mode", text, "bilinear"), Param("padding_mode", text, "zeros"))
        super().__init__(
            "grid_sample", "vision", (Param("input", tensor), Param("grid", tensor), *modes, ALIGN_CORNERS)
        )

    def output_shape(self, args: Arguments) -> Shape | None:
        shape, grid = tuple(args["input"].shape), tuple(args["grid"].shape)
        return (*shape[:2], *grid[1:-1]) if len(shape) == len(grid) >= 4 and shape[0] == grid[0] else None

    def terms(self, args: Arguments) -> int:
        return 16

    def pieces(self, call: Call) -> int:
        return math.prod(call.input.shape[: 1 if "grid" in call.differentiated else 2])

    def scratch(self, args: Arguments) -> float:
        return 3 * (5 if args["mode"] == "bicubic" else 3) ** (len(args["input"].shape) - 2)  # every possible tap


class AffineGrid(GridSpec):
    def __init__(self) -> None:
        super().__init__("affine_grid", "vision", (Param("theta", tensor), Param("size", integers), ALIGN_CORNERS))

    def output_shape(self, args: Arguments) -> Shape | None:
        size = tuple(args["size"])
        return (size[0], *size[2:], len(size) - 2) if len(size) in (4, 5) and min(size) >= 0 else None


SPECS = [GridSample(), AffineGrid()]
