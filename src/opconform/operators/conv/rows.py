"""Convolutions."""

from __future__ import annotations

import random
from collections.abc import Sequence

from opconform.cases.model import Arguments
from opconform.declaration.registry import BUILT_IN
from opconform.operators.space import BATCHES, CHANNELS, Pick, Space, along, window_input

#: Audio's long strides and causal filters, and the factorised kernels of images and video.
_PRESETS_BY_RANK: dict[int, Sequence[Pick]] = {
    1: (
        {"kernel": 16, "stride": 8, "padding": 4},
        {"kernel": 10, "stride": 5, "padding": 3},
        {"kernel": 4, "padding": 3, "groups": "depthwise"},
    ),
    2: ({"kernel": (7, 1), "padding": (3, 0)},),
    3: (
        {"kernel": (3, 1, 1), "padding": (1, 0, 0), "batch": 2},
        {"kernel": (1, 3, 3), "padding": (0, 1, 1), "batch": 2},
    ),
}


class ConvSpace(Space):
    layer_channels = tuple(
        {"channels": inputs, "out channels": outputs}
        for inputs, outputs in ((3, 16), (32, 32), (40, 24), (64, 18), (136, 8))
    )
    spike = "huge spike"
    windows = (
        {"kernel": 3, "padding": 1},
        {"kernel": 1, "kernel width": 9, "groups": "depthwise"},
        {"kernel": 1, "kernel width": 33},
    )

    def __init__(self, op: str, rank: int) -> None:
        super().__init__(BUILT_IN[op], rank)
        self.transposed, self.is_alias = "transpose" in op, op == "npu_convolution"
        named = () if self.transposed or self.is_alias else ("same", "valid")
        self.options = {
            "kernel": (3, 1, 2, 4, "uneven", "whole"),
            "stride": (1, 2, 3, "uneven"),
            "padding": (0, 1, "uneven", "wide", *named),
            "dilation": (1, 2, "uneven"),
            "groups": (1, 2, 3, "depthwise", "multiplier"),
            "bias": (False, True),
        }
        if self.transposed:
            self.options["output padding"] = (0, "most", "uneven")
        self.extents = {**self.extents, "out channels": CHANNELS[::-1]}
        if self.is_alias:
            self.extents["batch"] = BATCHES[:-1]
        # A transposed kernel's cost can grow with the square of its width.
        self.sized_options = ("groups", "depthwise groups", *["kernel width"] * (not self.transposed))
        self.slow_sizes = ("groups", "depthwise groups", *["batch"] * self.transposed)
        self.presets = (
            {"kernel": 3, "padding": 1},
            {"kernel": 1},
            {"kernel": 3, "padding": 1, "groups": "depthwise"},
            {"kernel": 3, "stride": 2, "padding": 1},
            {"kernel": 2, "stride": 2},
            {"kernel": 1, "stride": 2},
            {"kernel": 5, "padding": 2, "groups": 2},
            {"kernel": 3, "stride": 2, "padding": 1, "groups": "depthwise"},
        )
        self.rarer_presets = (
            {"kernel": (3, 7, 7), "stride": 2, "padding": (1, 3, 3)},
            {"kernel": 3},
            {"kernel": 1, "groups": 2},
            {"kernel": 3, "padding": 1, "groups": 4},
            {"kernel": (3, 7, 7), "padding": (1, 3, 3), "groups": "depthwise"},
            {"kernel": 3, "padding": 2, "dilation": 2},
            {"kernel": (2, 4, 4), "stride": (2, 4, 4)},
            {"kernel": 4, "stride": 2, "padding": 1},
            {"kernel": (1, 1, 7), "padding": (0, 0, 3)},
            {"kernel": 3, "stride": 2, "padding": 1, "output padding": "most"}
            if self.transposed
            else {"kernel": 5, "stride": 2, "padding": 2, "groups": "depthwise"},
            {"kernel": 3, "padding": 1, "groups": 6, "channels": 4, "out channels": 4, "bias": True},
            *_PRESETS_BY_RANK[rank],
        )
        wide = {1: 296, 2: 176, 3: 104}[rank]  # a weight of over 2^18 elements
        self.large_weights = (
            {"channels": wide, "out channels": wide, "stride": 1, "batch": 1},
            {"channels": 16, "out channels": 1031, "kernel": 1, "padding": 0, "stride": 1, "batch": 1},
        )
        self.sensitive = {"kernel": 3, "stride": 2, "padding": 1, "bias": True, "channels": 6, "out channels": 6}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        rank, sizes, named = self.rank, [pick[name] for name in self.spatial], pick["padding"] in ("same", "valid")
        kernel = (
            [min(size, 9 - 2 * rank) for size in sizes]
            if pick["kernel"] == "whole"
            else along(pick["kernel"], rank, (1, 2, 3, 5), rng)
        )
        kernel[-1] = pick.get("kernel width", kernel[-1])
        stride = along(1 if pick["padding"] == "same" else pick["stride"], rank, (1, 2, 3, 4), rng)
        dilation = along(pick["dilation"], rank, (1, 2, 3), rng)
        wide = [min(taps, 4) for taps in kernel]
        padding = wide if pick["padding"] == "wide" else along(0 if named else pick["padding"], rank, (0, 1, 2), rng)
        groups, inputs, outputs = self._channels(pick)
        args: Arguments = {"stride": tuple(stride), "dilation": tuple(dilation), "groups": groups}
        if self.transposed:
            most = [max(pair) - 1 for pair in zip(stride, dilation)]
            extra = {0: [0] * rank, "most": most}.get(pick["output padding"]) or [rng.randint(0, top) for top in most]
            spans = [(n - 1) * s + d * (k - 1) + e for n, k, s, d, e in zip(sizes, kernel, stride, dilation, extra)]
            padding = [min(amount, span // 2) for amount, span in zip(padding, spans)]
            args.update(weight=(groups * inputs, outputs, *kernel), output_padding=tuple(extra))
        else:
            if pick["padding"] != "same":
                sizes = [window_input(*window, pick) for window in zip(sizes, kernel, stride, padding, dilation)]
            args["weight"] = (groups * outputs, inputs, *kernel)
        args["padding"] = pick["padding"] if named else tuple(padding)
        return {
            **args,
            "input": self.shape(pick, sizes, groups * inputs),
            "bias": (groups * outputs,) if pick["bias"] else None,
        }

    @staticmethod
    def _channels(pick: Pick) -> tuple[int, int, int]:
        """The groups, and the input and output channels of each."""
        groups, inputs, outputs = pick["groups"], pick["channels"], pick["out channels"]
        if "depthwise groups" in pick:
            return pick["depthwise groups"], 1, 1
        if groups in ("depthwise", "multiplier"):
            return max(inputs, outputs, 2), 1, 1 if groups == "depthwise" else 2
        return (groups, inputs, outputs) if max(inputs, outputs) < 4096 else (1, inputs, outputs)


SPACES = [
    *(ConvSpace(f"conv{kind}{rank}d", rank) for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *(ConvSpace("npu_convolution", rank) for rank in (2, 3)),
]
