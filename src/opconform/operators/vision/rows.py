"""`grid_sample`, `affine_grid` and the shuffles. Resizing and patches have modules of their own."""

from __future__ import annotations

import random

from opconform.cases.model import Arguments, Fill
from opconform.declaration.operator import COPY_DATA
from opconform.declaration.registry import BUILT_IN
from opconform.operators.space import BATCHES, UNBATCHED, Pick, Space
from opconform.operators.vision.patches_rows import PATCHES_SPACES
from opconform.operators.vision.resize_rows import RESIZE_SPACES

#: Where the size is a power of two, or one more, these lie exactly on pixel centres and edges. Their number is prime.
_ON_EDGES = (-1, 0.5, -0.25, 1, 0, -0.75, 0.25, -0.5, 0.75, 1.25, -1.5, 0.125, -1.25, 2, -0.875, 1.5, -3, 0.875, 3)


class GridSampleSpace(Space):
    def __init__(self, mode: str, rank: int) -> None:
        super().__init__(BUILT_IN["grid_sample"], rank, mode)
        self.mode = mode
        self.options = {
            "padding": ("zeros", "border", "reflection"),
            "align": (False, True),
            "coordinates": ("around", "inside", "on edges", "far", "very far"),
        }
        self.extents |= {"batch": BATCHES[:-1], **dict.fromkeys(self.spatial, (6, 1, 2, 4, 5))}
        self.extents |= {f"output {name}": (4, 1, 3) for name in self.spatial}
        self.presets = ({}, {"padding": "border", "align": True}, {"padding": "reflection"})
        self.rarer_presets = ({"padding": "border", "align": False},)
        self.large_weights = (
            {f"output {name}": {2: 257, 3: 28}[rank] for name in self.spatial} | {"batch": 1, "channels": 1},
        )
        if mode == "nearest":
            self.data = COPY_DATA

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name != "grid":
            return super().fill(name, pick, args)
        # Past 2^31 pixels an int32 index overflows. Reflected, such a coordinate has no digit left to judge.
        reach = 300 if pick["padding"] == "reflection" else 6e4 if pick["dtype"] == "f16" else 1e10
        return {
            "around": Fill("uniform", (-1.3, 1.3)),
            "on edges": Fill("values", _ON_EDGES),
            "far": Fill("uniform", (-6, 6)),
            "very far": Fill("values", (0.3, reach, -0.6, 0.1, -reach, 0.7, reach / 7)),
        }.get(pick["coordinates"])

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        grid = (pick["batch"], *(pick[f"output {name}"] for name in self.spatial), self.rank)
        shape = self.shape(pick, [pick[name] for name in self.spatial])
        return {
            "input": shape,
            "grid": grid,
            "mode": self.mode,
            "padding_mode": pick["padding"],
            "align_corners": pick["align"],
        }


class AffineGridSpace(Space):
    layer_channels = ({"channels": 3},)
    large_weights = ({"batch": 1031},)
    windows = ()

    def __init__(self, rank: int) -> None:
        super().__init__(BUILT_IN["affine_grid"], rank)
        self.options = {"align": (False, True)}
        self.extents["batch"] = BATCHES[:-1]
        self.presets = ({}, {"align": True})

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        size = self.shape(pick, [pick[name] for name in self.spatial])
        return {"theta": (pick["batch"], self.rank, self.rank + 1), "size": size, "align_corners": pick["align"]}


class ShuffleSpace(Space):
    layer_channels = tuple({"channels": count} for count in (3, 1, 16))

    def __init__(self, op: str) -> None:
        super().__init__(BUILT_IN[op], 2)
        self.options = {"factor": (2, 1, 3, 4, 5), "more batch axes": ((), (2,), (3, 2))}
        self.presets = ({}, {"factor": 3})
        self.rarer_presets = ({"factor": 4}, {"factor": 8})

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        factor = min(pick["factor"], 2) if pick.get("frugal") else pick["factor"]
        extra = () if pick["batch"] == UNBATCHED or pick.get("frugal") else pick["more batch axes"]
        if self.op == "pixel_shuffle":
            shape = self.shape(pick, (pick["height"], pick["width"]), pick["channels"] * factor**2)
            return {"input": (*extra, *shape), "upscale_factor": factor}
        shape = self.shape(pick, (pick["height"] * factor, pick["width"] * factor))
        return {"input": (*extra, *shape), "downscale_factor": factor}


class ChannelShuffleSpace(Space):
    layer_channels = tuple({"channels": count} for count in (3, 16, 29))
    windows = ()

    def __init__(self) -> None:
        super().__init__(BUILT_IN["channel_shuffle"], 2)
        self.options = {"groups": (2, 1, 3, 4, 8), "rank": (4, 3, 5)}
        self.extents["batch"] = BATCHES[:-1]
        self.sized_options = self.slow_sizes = ("groups",)
        self.presets = ({}, {"groups": 3})
        self.rarer_presets = ({"groups": 4},)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        groups = 2 if pick.get("frugal") and 4 < pick["groups"] <= 8 else pick["groups"]
        height, width = pick["height"], pick["width"]
        sizes = {3: (height * width,), 4: (height, width), 5: (2, height, width)}[pick["rank"]]
        return {"input": self.shape(pick, sizes, groups * pick["channels"]), "groups": groups}


SPACES = [
    *map(ShuffleSpace, ("pixel_shuffle", "pixel_unshuffle")),
    *RESIZE_SPACES,
    *(GridSampleSpace(mode, rank) for mode in ("bilinear", "nearest") for rank in (2, 3)),
    GridSampleSpace("bicubic", 2),
    *map(AffineGridSpace, (2, 3)),
    *PATCHES_SPACES,
    ChannelShuffleSpace(),
]
