"""`interpolate` and its older names."""

from __future__ import annotations

import math
from typing import Any

from opconform.cases.canonical import is_number
from opconform.cases.model import Arguments, Shape
from opconform.declaration import FLOATS, Choice, Computed, Flag, Independent, Operator, Output, Param, Tensor, Windowed
from opconform.declaration.readers import collapse, integer, integers, number, per_axis

WEIGHTED_MODES = ("linear", "bilinear", "trilinear", "bicubic", "lanczos")


def _size(value: Any) -> Any:
    return integers(value) if isinstance(value, (tuple, list)) else integer(value)


def _scale(value: Any) -> Any:
    return number(value) if not isinstance(value, (tuple, list)) else tuple(map(number, value))


def _resized(args: Arguments, axes: dict[str, Shape]) -> Shape | None:
    rank = len(axes["space"])
    sizes = per_axis(args["size"], rank)
    if args["size"] is None:
        scales = per_axis(args["scale_factor"], rank)
        if not all(is_number(scale) and abs(scale) < 2**63 for scale in scales):
            return None
        sizes = tuple(math.floor(size * scale) for size, scale in zip(axes["space"], scales))
    return sizes if 0 < rank == len(sizes) else None


class Resize(Operator):
    """`implied` are the arguments of `interpolate` that this name fixes."""

    def __init__(self, name: str, params: dict[str, Param], **implied: Any) -> None:
        target = {"size": Param(_size, None), "scale_factor": Param(_scale, None)}
        super().__init__(
            name,
            params={"input": Tensor("batch channels *space"), **target, **params},
            results={"output": Output("batch channels *resized")},
            axes={
                "batch": Independent(),
                "channels": Independent(),
                "space": Windowed(ranks=(2, 1, 3)),
                "resized": Computed(_resized),
            },
            dtypes={"T": (*FLOATS, "u8")},
            kin="interpolate",
        )
        self._implied = {"mode": "nearest", "align_corners": None, "recompute_scale_factor": None, "antialias": False}
        self._implied.update(implied)

    def as_interpolate(self, args: Arguments) -> Arguments:
        """The arguments with which `interpolate` does the same."""
        return {**self._implied, **args}

    def equivalent(self, args: Arguments) -> tuple[str, Arguments] | None:
        return None if self.name == "interpolate" else ("interpolate", self.as_interpolate(args))

    def drop_redundant(self, args: Arguments) -> None:
        for name in ("size", "scale_factor"):
            args[name] = collapse(args[name], len(args["input"].shape) - 2)
        if args.get("align_corners") is False and args["mode"] in WEIGHTED_MODES:
            args["align_corners"] = None
        if args.get("recompute_scale_factor") is False:
            args["recompute_scale_factor"] = None

    def terms(self, args: Arguments) -> int:
        return 2 ** (len(args["input"].shape) - 2)


_MODES = ("nearest", "linear", "bilinear", "trilinear", "nearest-exact", "area", "bicubic")
_HOW = {"mode": Choice(_MODES, "nearest"), "align_corners": Flag(None)}
RESIZES = [
    Resize("interpolate", {**_HOW, "recompute_scale_factor": Flag(None), "antialias": Flag()}),
    Resize("upsample", _HOW),
    Resize("upsample_nearest", {}),
    Resize("upsample_bilinear", {}, mode="bilinear", align_corners=True),
]
