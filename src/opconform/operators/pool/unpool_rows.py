"""Max unpooling."""

from __future__ import annotations

import itertools
import math
import random

from opconform.cases.geometry import geometry
from opconform.cases.model import Arguments, Call, Fill
from opconform.declaration.calls import replace_call
from opconform.operators.pool.unpool_spec import MAX_UNPOOLS
from opconform.operators.space import Pick, Space, along

#: Indices that are all different are spelled out in the case's line.
_MOST_SPELLED = 40


class MaxUnpoolSpace(Space):
    #: Its kernel is one scatter, which the windows' sizes do not reach.
    is_alias = True

    def __init__(self, rank: int) -> None:
        super().__init__(MAX_UNPOOLS[rank - 1], rank)
        self.options = {
            "window": (2, 1, 3, "uneven"),
            "stride": (None, 1, 2, "uneven"),
            "padding": (0, "most"),
            "output": ("default", "larger", "smaller", "uneven"),
            "reach": ("anywhere", "distinct", "repeated", "ends"),
        }
        self.presets = (
            {},
            {"output": "larger"},
            {"window": 3, "stride": 2, "padding": "most", "output": "uneven"},
            {"window": "uneven"},
        )
        self.layer_data = ("signed", "special")
        self.sensitive = {"output": "uneven"}

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        """On every device, torch's backward pass raises unless it can view each plane of indices as one row."""
        call = super().call(pick, repeat)
        indices = call.tensors["indices"]
        strides = geometry(indices.shape, indices.layout, indices.strides).strides
        axes = [(size, step) for size, step in list(zip(indices.shape, strides))[-self.rank :] if size > 1]
        is_row = all(outer == size * step for (_, outer), (size, step) in itertools.pairwise(axes))
        return call if is_row else replace_call(call, grad=None)

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        rank, sizes = self.rank, [pick[name] for name in self.spatial]
        kernel = along(pick["window"], rank, (1, 2, 3), rng)
        stride = kernel if pick["stride"] is None else along(pick["stride"], rank, (1, 2, 3), rng)
        if pick.get("frugal") or math.prod(sizes) * pick["channels"] > 2000:  # only the last axis grows
            kernel, stride = ([*[1] * (rank - 1), each[-1]] for each in (kernel, stride))
        padding = [(taps - 1) // 2 if pick["padding"] else 0 for taps in kernel]
        shape = self.shape(pick, sizes)
        args: Arguments = {"input": shape, "indices": shape, "kernel_size": tuple(kernel), "stride": tuple(stride)}
        args |= {"padding": tuple(padding), "output_size": None}
        if pick["output"] != "default":
            sides = along({"larger": 1, "smaller": -1}.get(pick["output"], "uneven"), rank, (1, 0, -1), rng)
            axes = zip(self._plane(args), sides, stride)
            args["output_size"] = tuple(max(size + side * (step - 1), 1) for size, side, step in axes)
        return args

    def _plane(self, args: Arguments) -> list[int]:
        """The output's sizes, while `indices` is still a shape."""
        axes = zip(args["indices"][-self.rank :], args["kernel_size"], args["stride"], args["padding"])
        return args["output_size"] or [(size - 1) * step + taps - 2 * pad for size, taps, step, pad in axes]

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name != "indices":
            return super().fill(name, pick, args)
        places, count = math.prod(self._plane(args)), math.prod(args["indices"][-self.rank :])
        if pick["reach"] == "distinct" and count < min(places, _MOST_SPELLED):  # one more, so that planes differ
            return Fill("values", tuple(random.Random(pick["salt"]).sample(range(places), count + 1)))
        last = places - 1
        reaches = {"repeated": Fill("ints", (max(last - 2, 0), last)), "ends": Fill("values", (last, 0, 0, last, 0))}
        return reaches.get(pick["reach"])
