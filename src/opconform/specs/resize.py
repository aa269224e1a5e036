"""`interpolate` and its older names."""

from __future__ import annotations

import math
from typing import Any

from opconform.cases.canonical import is_number
from opconform.cases.model import Arguments, Shape
from opconform.specs.base import (
    Param,
    Spec,
    collapse,
    flag,
    input_dimensions,
    integer,
    integers,
    number,
    optional,
    per_axis,
    tensor,
    text,
)

WEIGHTED_MODES = ("linear", "bilinear", "trilinear", "bicubic", "lanczos")


def _size(value: Any) -> Any:
    return integers(value) if isinstance(value, (tuple, list)) else integer(value)


def _scale(value: Any) -> Any:
    return number(value) if not isinstance(value, (tuple, list)) else tuple(map(number, value))


class Resize(Spec):
    def __init__(self, name: str, *params: Param, **implied: Any) -> None:
        target = (Param("size", optional(_size), None), Param("scale_factor", optional(_scale), None))
        super().__init__(name, "vision", (Param("input", tensor), *target, *params))
        self._implied = {"mode": "nearest", "align_corners": None, "recompute_scale_factor": None, "antialias": False}
        self._implied.update(implied)
        self.kin = "interpolate"
        self.modes = {"mode": ("nearest", "linear", "bilinear", "trilinear", "nearest-exact", "area", "bicubic")}

    def as_interpolate(self, args: Arguments) -> Arguments:
        """The arguments with which `interpolate` does the same."""
        return {**self._implied, **args}

    def drop_redundant(self, args: Arguments) -> None:
        for name in ("size", "scale_factor"):
            args[name] = collapse(args[name], len(args["input"].shape) - 2)
        if args.get("align_corners") is False and args["mode"] in WEIGHTED_MODES:
            args["align_corners"] = None
        if args.get("recompute_scale_factor") is False:
            args["recompute_scale_factor"] = None

    def output_shape(self, args: Arguments) -> Shape | None:
        shape = tuple(args["input"].shape)
        rank = len(shape) - 2
        sizes = per_axis(args["size"], rank)
        if args["size"] is None:
            scales = per_axis(args["scale_factor"], rank)
            if not all(is_number(scale) and abs(scale) < 2**63 for scale in scales):
                return None
            sizes = tuple(math.floor(size * scale) for size, scale in zip(shape[2:], scales))
        return (*shape[:2], *sizes) if rank > 0 and len(sizes) == rank and min(sizes) >= 0 else None

    def terms(self, args: Arguments) -> int:
        return 2 ** (len(args["input"].shape) - 2)

    def dimensions(self, args: Arguments) -> dict[str, list[tuple[str, int]]]:
        return input_dimensions(args, len(args["input"].shape) - 2)

    def independent_axes(self, args: Arguments) -> int:
        return 2


_MODE = (Param("mode", text, "nearest"), Param("align_corners", optional(flag), None))
SPECS = [
    Resize(
        "interpolate", *_MODE, Param("recompute_scale_factor", optional(flag), None), Param("antialias", flag, False)
    ),
    Resize("upsample", *_MODE),
    Resize("upsample_nearest"),
    Resize("upsample_bilinear", mode="bilinear", align_corners=True),
]
