"""Pooling."""

from __future__ import annotations

import random

from opconform.cases.model import Arguments
from opconform.declaration.registry import BUILT_IN
from opconform.operators.pool.lp_rows import LpPoolSpace
from opconform.operators.pool.unpool_rows import MaxUnpoolSpace
from opconform.operators.space import Pick, Space, along, matrix_friendly, window_input


class PoolSpace(Space):
    layer_channels = ({"channels": 3}, {"channels": 64}, {"channels": 40})

    def __init__(self, op: str, rank: int) -> None:
        super().__init__(BUILT_IN[op], rank)
        self.is_max = "max" in op
        if self.is_max:
            self.layer_data = ("negative", "special")
            self.options["indices"] = (False, True)

    def common(self, pick: Pick, sizes: list[int]) -> Arguments:
        return {"input": self.shape(pick, sizes), **({"return_indices": pick["indices"]} if self.is_max else {})}


class WindowSpace(PoolSpace):
    def __init__(self, kind: str, rank: int) -> None:
        super().__init__(f"{kind}_pool{rank}d", rank)
        self.options |= {
            "kernel": (2, 1, 3, 4, "uneven", "whole"),
            "stride": (None, 1, 2, 3, "uneven"),
            "padding": (0, "most", "uneven"),
            "ceil": (False, True),
        }
        if self.is_max:
            self.options["dilation"] = (1, 2, "uneven")
            self.byte_dtypes = ["i8"] * (rank == 2)
        else:
            self.options["count pad"] = (True, False)
            self.options |= {"divisor": (None, 5, 1)} if rank > 1 else {}
            self.lane_dtypes = self.rare_dtypes
        self.sized_options = ("kernel width",)
        overlapping = {"kernel": 3, "padding": "most"}
        self.presets = (
            {},
            {**overlapping, "stride": 2},
            {**overlapping, "stride": 1},
            {"kernel": 3, "stride": 2, "ceil": True},
        )
        self.rarer_presets = (
            {"ceil": True},
            {"kernel": 3, "stride": 2, "ceil": False},
            {"kernel": 2, "stride": 1},
            {"kernel": (3, 5, 5), "stride": 1, "padding": "most"},
            {"kernel": 4},
            {"kernel": "whole"},
            *[
                {"kernel": (1, 3, 3), "stride": (1, 2, 2), "padding": "most", "indices": each}
                for each in (False, True)
                if rank == 3
            ],
        )
        self.sensitive = {**overlapping, "stride": 2}
        self.windows = (
            {**overlapping, "stride": 1},
            {"kernel": 2, "kernel width": 17, "stride": 1},
            {"kernel": 1, "kernel width": 70, "stride": 2, "padding": "most"},
            {"kernel": 1, "kernel width": 260, "stride": 1},
            *[{"kernel": 13, "stride": 1, "padding": "most"}] * (rank < 3),
        )

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        rank, sizes = self.rank, [pick[name] for name in self.spatial]
        kernel = (
            [min(size, 17) for size in sizes]
            if pick["kernel"] == "whole"
            else along(pick["kernel"], rank, (1, 2, 3, 5), rng)
        )
        kernel[-1] = pick.get("kernel width", kernel[-1])
        stride = kernel if pick["stride"] is None else along(pick["stride"], rank, (1, 2, 3, 4), rng)
        dilation = along(pick.get("dilation", 1), rank, (1, 2, 3), rng)
        most = [min(taps // 2, 8) for taps in kernel]
        padding = {0: [0] * rank, "most": most}.get(pick["padding"]) or [rng.randint(0, top) for top in most]
        sizes = [window_input(*window, pick) for window in zip(sizes, kernel, stride, padding, dilation)]
        # No window may step over the whole input, and torch's 3-d average wants an input as large as its kernel.
        floors = (
            kernel if self.op == "avg_pool3d" else [step if amount else 1 for step, amount in zip(dilation, padding)]
        )
        args = self.common(pick, list(map(max, sizes, floors)))
        args.update(kernel_size=tuple(kernel), stride=tuple(stride), padding=tuple(padding), ceil_mode=pick["ceil"])
        if self.is_max:
            return {**args, "dilation": tuple(dilation)}
        return {
            **args,
            "count_include_pad": pick["count pad"],
            **({"divisor_override": pick["divisor"]} if rank > 1 else {}),
        }


class AdaptiveSpace(PoolSpace):
    def __init__(self, kind: str, rank: int) -> None:
        super().__init__(f"adaptive_{kind}_pool{rank}d", rank)
        self.options["output"] = ("ragged", "one", "divisor", "same", "larger", "uneven")
        self.sized_options = tuple(f"output {name}" for name in self.spatial)
        self.presets = ({}, {"output": "one"}, {"output": "divisor"})
        self.windows = tuple({"output": "same", "output width": out} for out in (701, 50, 7))
        # Fixed outputs, as classifiers and pyramids have; then windows of one length that are not evenly spaced.
        self.rarer_presets = (
            *(dict.fromkeys(self.sized_options, out) for out in (2, 3, 7)),
            *(dict.fromkeys(self.sized_options, 6) | dict.fromkeys(self.spatial, size) for size in (9, 15)),
        )

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        sizes = [pick[name] for name in self.spatial]
        wanted = []
        for name, size in zip(self.spatial, sizes):
            kind = rng.choice([*self.options["output"][:-1], "none"]) if pick["output"] == "uneven" else pick["output"]
            divisor = next((size // step for step in (2, 3, 5) if size % step == 0), size)
            outputs = {"one": 1, "divisor": divisor, "same": size, "larger": size + rng.randint(1, min(size + 2, 9))}
            outputs |= {
                "ragged": rng.randint(min(2, size), max(size - 1, min(2, size))),
                "none": None if self.rank > 1 else size,
            }
            out = pick.get(f"output {name}", outputs[kind])
            wanted.append(out if self.is_max or size < 4096 else matrix_friendly(size, out or size))
        return {**self.common(pick, sizes), "output_size": tuple(wanted)}


SPACES = [
    *(space(kind, rank) for space in (WindowSpace, AdaptiveSpace) for kind in ("avg", "max") for rank in (1, 2, 3)),
    *(space(rank) for space in (LpPoolSpace, MaxUnpoolSpace) for rank in (1, 2, 3)),
]
