"""`unfold` and `fold`."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator

from opconform.cases.model import Arguments, Shape
from opconform.declaration.operator import Operator
from opconform.operators.space import Pick, Space, along, window_input
from opconform.operators.vision.patches_spec import FOLD, UNFOLD, window_counts


class PatchesSpace(Space):
    layer_channels = ({"channels": 3}, {"channels": 16})

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator, 2)
        self.options = {
            "kernel": (2, 1, 3, "uneven"),
            "stride": (1, 2, "kernel", "uneven"),
            "padding": (0, 1, "uneven"),
            "dilation": (1, 2, "uneven"),
        }
        self.presets = ({"kernel": 3, "padding": 1}, {"kernel": 2, "stride": "kernel"})
        self.sensitive = {"kernel": 3, "stride": 2, "padding": 1}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        kernel = along(pick["kernel"], 2, (1, 2, 3, 5), rng)
        if pick.get("frugal"):  # the columns are as many times larger than the image as the kernel has taps
            is_huge = math.prod(abs(pick[name]) for name in self.extents) > 2**16
            kernel = [min(kernel[0], 1 if is_huge else 2), min(kernel[1], 2)]
        stride = kernel if pick["stride"] == "kernel" else along(pick["stride"], 2, (1, 2, 3, 4), rng)
        padding, dilation = along(pick["padding"], 2, (0, 1, 2, 4), rng), along(pick["dilation"], 2, (1, 2, 3), rng)
        sizes = [pick[name] for name in self.spatial]
        image = tuple(window_input(*window, pick) for window in zip(sizes, kernel, stride, padding, dilation))
        names = ("kernel_size", "stride", "padding", "dilation")
        args: Arguments = dict(zip(names, map(tuple, (kernel, stride, padding, dilation))))
        if self.operator is UNFOLD:
            return {**args, "input": self.shape(pick, image)}
        windows = math.prod(window_counts(args, image) or ())
        columns = self.shape(pick, (windows,), pick["channels"] * math.prod(kernel))
        return {**args, "input": columns, "output_size": image}

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """Columns without a batch have no channels-last form, but are as often transposed."""
        layout = layout.replace("channels_last", "transposed") if len(shape) == 2 else layout
        return super().laid_out(shape, layout, pick, name)

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        """Wide windows, whose many overlaps show a sum that is kept in half, and the patches of a transformer."""
        for dtype in self.dtypes[:3]:
            yield {"dtype": dtype, "data": "positive", "kernel": 7, "padding": 3, "height": 12, "width": 13}
            yield {"dtype": dtype, "kernel": 16, "stride": "kernel", "height": 32, "width": 50}
            yield {"dtype": dtype, "kernel": 7, "stride": 4, "padding": 2, "height": 17, "width": 20}
            yield {"dtype": dtype, "kernel": (1, 33), "stride": (1, 8), "height": 1, "width": 300}


PATCHES_SPACES = [PatchesSpace(UNFOLD), PatchesSpace(FOLD)]
