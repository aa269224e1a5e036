"""Resizing, sampling grids, and moving values between channels and pixels."""

from __future__ import annotations

from opconform.cases.model import Arguments
from opconform.declaration import (
    FLOATS,
    INTEGERS,
    Choice,
    Dtypes,
    Fixed,
    Flag,
    Independent,
    Operator,
    Output,
    Reduced,
    Size,
    Sizes,
    Tensor,
    Windowed,
)
from opconform.declaration.operator import COPY_DATA
from opconform.operators.vision.patches_spec import FOLD, UNFOLD
from opconform.operators.vision.resize_spec import RESIZES


class GridOperator(Operator):
    def drop_redundant(self, args: Arguments) -> None:
        args["align_corners"] = args["align_corners"] or None


class GridSample(GridOperator):
    def terms(self, args: Arguments) -> int:
        return 16

    def scratch(self, args: Arguments) -> float:
        return 3 * (5 if args["mode"] == "bicubic" else 3) ** (len(args["input"].shape) - 2)  # every possible tap


GRID_SAMPLE = GridSample(
    "grid_sample",
    params={
        "input": Tensor("batch channels *space"),
        "grid": Tensor("batch *points coordinates"),
        "mode": Choice(("bilinear", "nearest", "bicubic"), "bilinear"),
        "padding_mode": Choice(("zeros", "border", "reflection"), "zeros"),
        "align_corners": Flag(None),
    },
    results={"output": Output("batch channels *points")},
    axes={
        "batch": Independent(),
        "channels": Independent(),
        "space": Windowed(ranks=(2, 3)),
        "points": Windowed(ranks="space", prefix="output"),
        "coordinates": Fixed(lambda ranks: ranks["space"]),
    },
)

AFFINE_GRID = GridOperator(
    "affine_grid",
    params={
        "theta": Tensor("batch coordinates coefficients"),
        "size": Sizes("batch channels *space"),
        "align_corners": Flag(None),
    },
    results={"output": Output("batch *space coordinates")},
    axes={
        "batch": Independent(),
        "channels": Reduced(),  # no result depends on them
        "space": Windowed(ranks=(2, 3)),
        "coordinates": Fixed(lambda ranks: ranks["space"]),
        "coefficients": Fixed(lambda ranks: ranks["space"] + 1),
    },
    data=("signed", "whole", "positive", "offset", "small"),
)


def _shuffle(name: str, factor: str, *, to_pixels: bool) -> Operator:
    deep, wide = (
        f"*batch (channels {factor} {factor}) height width",
        f"*batch channels (height {factor}) (width {factor})",
    )
    return Operator(
        name,
        params={"input": Tensor(deep if to_pixels else wide), factor: Size(factor)},
        results={"output": Output(wide if to_pixels else deep)},
        axes={
            "batch": Independent(ranks=(1, 0, 2, 3)),
            "channels": Independent(),
            "height": Windowed(),
            "width": Windowed(),
            factor: Windowed(),
        },
        dtypes={"T": Dtypes((*FLOATS, *INTEGERS), optional=("bool",))},
        data=COPY_DATA,
    )


SHUFFLES = [
    _shuffle("pixel_shuffle", "upscale_factor", to_pixels=True),
    _shuffle("pixel_unshuffle", "downscale_factor", to_pixels=False),
]

CHANNEL_SHUFFLE = Operator(
    "channel_shuffle",
    params={"input": Tensor("batch (groups channels_per_group) *space"), "groups": Size("groups")},
    results={"output": Output("batch (channels_per_group groups) *space")},
    axes={
        "batch": Independent(),
        "groups": Reduced(),  # neither can be cut, since the output interleaves them
        "channels_per_group": Reduced(),
        "space": Windowed(ranks=(2, 1, 3)),
    },
    dtypes={"T": Dtypes((*FLOATS, *INTEGERS), optional=("bool",))},
    data=COPY_DATA,
)

OPERATORS = [*RESIZES, GRID_SAMPLE, AFFINE_GRID, *SHUFFLES, FOLD, UNFOLD, CHANNEL_SHUFFLE]
