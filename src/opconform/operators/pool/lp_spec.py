"""Power-average pooling."""

from __future__ import annotations

import math

from opconform.cases.model import Arguments, Shape
from opconform.cases.vocabulary import DTYPES
from opconform.declaration import (
    FLOATS,
    Computed,
    Dtypes,
    Flag,
    Independent,
    Number,
    Operator,
    Output,
    Param,
    Tensor,
    Windowed,
)
from opconform.declaration.axes import window_count
from opconform.declaration.readers import one_or_each, per_axis


def _result_dtype(args: Arguments) -> str:
    return args["input"].dtype if DTYPES[args["input"].dtype].is_float else "f32"


class LpPool(Operator):
    def __init__(self, rank: int) -> None:
        self.rank = rank
        super().__init__(
            f"lp_pool{rank}d",
            params={
                "input": Tensor("*batch channels *space"),
                "norm_type": Number(),
                "kernel_size": Param(one_or_each(rank)),
                "stride": Param(one_or_each(rank), None),
                "ceil_mode": Flag(),
            },
            results={"output": Output("*batch channels *pooled", _result_dtype)},
            axes={
                "batch": Independent(ranks=(1, 0)),
                "channels": Independent(),
                "space": Windowed(ranks=(rank,)),
                "pooled": Computed(lambda args, axes: self._pooled(axes["space"], args)),
            },
            dtypes={"T": Dtypes(FLOATS, rare=("i64",))},
            data=("signed", "whole", "positive", "negative", "large", "small", "special"),
            has_second_derivative=False,
        )

    def drop_redundant(self, args: Arguments) -> None:
        if args["stride"] in ((), args["kernel_size"]):
            args["stride"] = None

    def windows(self, args: Arguments) -> list[tuple[int, int]]:
        """Kernel and stride along each axis."""
        stride = args["kernel_size"] if args["stride"] is None else args["stride"]
        return list(zip(per_axis(args["kernel_size"], self.rank), per_axis(stride, self.rank)))

    def _pooled(self, sizes: Shape, args: Arguments) -> Shape | None:
        windows = self.windows(args)
        if len(windows) != self.rank or any(stride < 1 for _, stride in windows):
            return None
        return tuple(window_count(size, *window, 0, 1, args["ceil_mode"]) for size, window in zip(sizes, windows))

    def terms(self, args: Arguments) -> int:
        return math.prod(per_axis(args["kernel_size"], self.rank))


LP_POOLS = [LpPool(rank) for rank in (1, 2, 3)]
