"""`interpolate` and its older names."""

from __future__ import annotations

import math
import random

from opconform.cases.model import Arguments
from opconform.cases.vocabulary import FLOATS
from opconform.declaration.operator import COPY_DATA
from opconform.declaration.registry import BUILT_IN
from opconform.operators.space import BATCHES, Pick, Space, matrix_friendly
from opconform.operators.vision.resize_spec import WEIGHTED_MODES

_FACTORS = {
    "double": (2,),
    "up": (1.3, 1.5, 1.7, 2.5, 2.9),
    "down": (0.4, 0.6, 0.7, 0.75),
    "half": (0.5,),
    "whole": (3, 4, 8),
    "same": (1,),
    "far down": (0.1, 0.15, 0.25, 0.3),
    "one": (0,),
}
#: Ratios for depth, height and width that may have a kernel of their own, or be mistaken for one that has.
_RATIOS = ((3, 3, 3), (1, 4, 4), (1, 10, 10), (2, 2, 3), (2, 3, 2), (1, 2, 2), (0.5, 0.25, 0.25), (0.53, 0.53, 0.53))
LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


class ResizeSpace(Space):
    def __init__(self, mode: str, rank: int, *, antialias: bool = False, op: str = "interpolate") -> None:
        super().__init__(BUILT_IN[op], rank, f"{mode} {antialias}")
        self.mode, self.antialias, self.is_alias = mode, antialias, op != "interpolate"
        self.options = {"scale": (*_FACTORS, "uneven"), "given": ("size", "scale_factor")}
        if op == "interpolate":
            self.options["given"] = ("size", "scale_factor", "recompute")
        if mode in WEIGHTED_MODES and op != "upsample_bilinear":
            self.options["align"] = (False, True)
        if mode.startswith("nearest"):
            self.data = COPY_DATA
        if mode.startswith("nearest") or (rank == 2 and mode != "area"):
            self.byte_dtypes = ["u8"] if rank == 2 else []
        else:
            self.dtypes = FLOATS
        self.extents["batch"] = BATCHES[:-1]
        self.sized_options = tuple(f"output {name}" for name in self.spatial)
        self.presets = ({"given": "scale_factor"}, {"scale": "up"}, {"scale": "down"}, {"scale": "half"})
        self.rarer_presets = [
            {"ratios": ratios, "given": ("size", "scale_factor")[turn % 2]}
            for turn, ratios in enumerate(dict.fromkeys(each[-rank:] for each in _RATIOS))
        ]
        self.windows = ({"scale": "down"}, {"scale": "up"}, {"scale": "same", "output width": 27})[
            : 3 if antialias or mode == "area" else 2 if mode in WEIGHTED_MODES else 1
        ]
        self.windows += ({"ratios": (0.9,) * rank},) * antialias
        self.sensitive = {"scale": "down" if antialias else "up", "given": "scale_factor", "height": 7, "width": 9}

    def _factor(self, kind: str, size: int, rng: random.Random, frugal: bool) -> float:
        factor = rng.choice(_FACTORS[rng.choice(list(_FACTORS)) if kind == "uneven" else kind])
        factor = min(factor, 2 if size > 4096 else 1.5) if frugal else min(factor, 8 if size * self.rank < 16 else 3)
        if size * factor < 1:
            factor = 1 if size == 1 else round(1.25 / size, 9)
        # A scale that leaves a size unchanged, or doubles it under nearest, has no single right answer.
        whole = math.floor(size * factor) / size
        return whole if whole == 1 or (whole == 2 and self.mode.startswith("nearest")) else factor

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        sizes = [pick[name] for name in self.spatial]
        if factors := pick.get("ratios"):  # the output keeps about the size asked for, or twice that
            sizes = [
                math.ceil(size / (factor if factor < 1 else max(factor / 2, 1))) for size, factor in zip(sizes, factors)
            ]
        else:
            factors = [self._factor(pick["scale"], size, rng, pick.get("frugal", False)) for size in sizes]
        natural = [math.floor(size * factor) for size, factor in zip(sizes, factors)]
        outputs = [pick.get(f"output {name}", out) for name, out in zip(self.spatial, natural)]
        if not self.mode.startswith("nearest"):
            outputs = list(map(matrix_friendly, sizes, outputs))
        # One pixel wide, torch's own antialias and uint8 kernels are wrong, and with them every backend built on them.
        if self.mode in ("bilinear", "bicubic") and outputs[1] == 1 and (self.antialias or pick["dtype"] == "u8"):
            outputs[1] = 2
        args: Arguments = {"input": self.shape(pick, sizes)}
        if pick["given"] == "size" or outputs != natural:
            args["size"] = tuple(outputs)
        else:
            args["scale_factor"] = tuple(factors)
            args.update({"recompute_scale_factor": True} if pick["given"] == "recompute" else {})
        if self.op in ("interpolate", "upsample"):
            args.update(mode=self.mode, align_corners=pick.get("align"))
        return {**args, "antialias": True} if self.antialias else args


RESIZE_SPACES = [
    *(
        ResizeSpace(mode, rank)
        for rank, linear in LINEAR_MODES.items()
        for mode in ("nearest", "nearest-exact", "area", linear)
    ),
    ResizeSpace("bicubic", 2),
    *(ResizeSpace(mode, 2, antialias=True) for mode in ("bilinear", "bicubic")),
    *(ResizeSpace(mode, rank, op="upsample") for rank, mode in (*LINEAR_MODES.items(), (2, "nearest"), (2, "bicubic"))),
    *(ResizeSpace("nearest", rank, op="upsample_nearest") for rank in (1, 2, 3)),
    ResizeSpace("bilinear", 2, op="upsample_bilinear"),
]
