"""Sampling grids: making them, and reading an image through them."""

from __future__ import annotations

import math
from collections.abc import Mapping

from opconform.cases.model import Arguments, Call, Shape
from opconform.specs.base import (
    Param,
    Spec,
    axis_names,
    flag,
    input_dimensions,
    integers,
    optional,
    reshaped,
    tensor,
    text,
)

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
        self.modes = {"mode": ("bilinear", "nearest", "bicubic"), "padding_mode": ("zeros", "border", "reflection")}

    def output_shape(self, args: Arguments) -> Shape | None:
        shape, grid = tuple(args["input"].shape), tuple(args["grid"].shape)
        return (*shape[:2], *grid[1:-1]) if len(shape) == len(grid) >= 4 and shape[0] == grid[0] else None

    def dimensions(self, args: Arguments) -> dict[str, list[tuple[str, int]]]:
        rank = len(args["input"].shape) - 2
        outputs = {f"output {label}": [("grid", axis)] for axis, label in enumerate(axis_names(rank, rank), 1)}
        return {**input_dimensions(args, rank), "batch": [("input", 0), ("grid", 0)], **outputs}

    def terms(self, args: Arguments) -> int:
        return 16

    def pieces(self, call: Call) -> int:
        return math.prod(call.input.shape[: 1 if "grid" in call.differentiated else 2])

    def scratch(self, args: Arguments) -> float:
        return 3 * (5 if args["mode"] == "bicubic" else 3) ** (len(args["input"].shape) - 2)  # every possible tap


class AffineGrid(GridSpec):
    sizing = ("size",)

    def __init__(self) -> None:
        super().__init__("affine_grid", "vision", (Param("theta", tensor), Param("size", integers), ALIGN_CORNERS))

    def output_shape(self, args: Arguments) -> Shape | None:
        size = tuple(args["size"])
        return (size[0], *size[2:], len(size) - 2) if len(size) in (4, 5) and min(size) >= 0 else None

    def extents(self, args: Arguments) -> dict[str, int]:
        return dict(zip(axis_names(len(args["size"]), len(args["size"]) - 2), args["size"]))

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        return reshaped({**args, "size": tuple(extents.values())}, theta=(extents["batch"], *args["theta"].shape[1:]))


SPECS = [GridSample(), AffineGrid()]
