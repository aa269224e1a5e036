"""Group norm."""

from __future__ import annotations

import math
import random

from opconform.cases.data import input_fill
from opconform.cases.model import Arguments, Fill
from opconform.declaration.registry import BUILT_IN
from opconform.operators.space import BATCHES, Pick, Space


class GroupNormSpace(Space):
    layer_channels = tuple({"channels": count} for count in (1, 4, 10, 16, 30))
    layer_data = ("signed", "offset")
    large_weights = ({"groups": 32, "channels": 130},)
    spike = "huge spike"
    windows = ({}, {"groups": 8})

    def __init__(self, rank: int) -> None:
        super().__init__(BUILT_IN["group_norm"], rank)
        self.options = {
            "groups": (2, 1, 3, 8),
            "affine": ("both", "none", "weight", "bias"),
            "eps": (1e-5, 1e-3, 0.5, 1e-9),
        }
        if rank == 1:
            self.options["flat"] = (False, True)
        self.extents["batch"] = BATCHES[:-1]
        self.sized_options = ("groups",)
        self.presets = (
            {},
            {"affine": "none"},
            {"groups": 32, "channels": 2},
            {"groups": 1},
            {"groups": 16, "channels": 1},
        )
        self.rarer_presets = ({"groups": 32}, {"groups": 8, "eps": 1e-6}, {"groups": 4, "affine": "none"})

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        return (
            input_fill(pick["data"], pick["dtype"], copies=False) if name == "input" else super().fill(name, pick, args)
        )

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        sizes = [pick[name] for name in self.spatial]
        if pick.get("flat") and sizes[0] < 8:
            sizes = []
        groups = 2 if pick.get("frugal") and 2 < pick["groups"] <= 32 else pick["groups"]
        # F.group_norm refuses a single value to normalise.
        channels = groups * (pick["channels"] + (pick["batch"] * pick["channels"] * math.prod(sizes) == 1))
        weight, bias = ((channels,) if pick["affine"] in ("both", name) else None for name in ("weight", "bias"))
        shape = self.shape(pick, sizes, channels)
        return {"input": shape, "num_groups": groups, "weight": weight, "bias": bias, "eps": pick["eps"]}


SPACES = [GroupNormSpace(rank) for rank in (1, 2, 3)]
