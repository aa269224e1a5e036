"""Average and max pooling, fixed and adaptive, and the list of the whole family."""

from __future__ import annotations

import math
from typing import Any

from opconform.cases.model import Arguments, Shape
from opconform.declaration import (
    FLOATS,
    INTEGERS,
    Computed,
    Dtypes,
    Flag,
    Independent,
    Integer,
    Operator,
    Output,
    Param,
    Tensor,
    Windowed,
)
from opconform.declaration.axes import window_count
from opconform.declaration.operator import SUM_DATA
from opconform.declaration.readers import collapse, integer, one_or_each, optional, per_axis
from opconform.operators.pool.lp_spec import LP_POOLS
from opconform.operators.pool.unpool_spec import MAX_UNPOOLS

MAX_DATA = ("signed", "ties", "negative", "lowest", "minus infinity", "large", "small", "special")


class Pool(Operator):
    def __init__(self, name: str, rank: int, params: dict[str, Param], **details: Any) -> None:
        self.rank, self.is_max = rank, "max" in name
        results = {"output": Output("*batch channels *pooled")}
        if self.is_max:
            params = {**params, "return_indices": Flag()}
            results["indices"] = Output("*batch channels *pooled", "i64", when="return_indices")
        super().__init__(
            f"{name}{rank}d",
            params={"input": Tensor("*batch channels *space"), **params},
            results=results,
            axes={
                "batch": Independent(ranks=(1, 0)),
                "channels": Independent(),
                "space": Windowed(ranks=(rank,)),
                "pooled": Computed(lambda args, axes: self.pooled(axes["space"], args)),
            },
            data=MAX_DATA if self.is_max else SUM_DATA,
            **details,
        )

    def pooled(self, sizes: Shape, args: Arguments) -> Shape | None:
        raise NotImplementedError


class WindowPool(Pool):
    def __init__(self, kind: str, rank: int) -> None:
        each = one_or_each(rank)
        params = {"kernel_size": Param(each), "stride": Param(each, None), "padding": Param(each, 0, least=0)}
        if kind == "max":
            params |= {"dilation": Param(each, 1), "ceil_mode": Flag()}
            dtypes = Dtypes((*FLOATS, *INTEGERS) if rank > 1 else FLOATS)
        else:
            params |= {"ceil_mode": Flag(), "count_include_pad": Flag(True)}
            if rank > 1:
                params["divisor_override"] = Integer(None)
            dtypes = Dtypes(FLOATS, rare=("i64",))
        super().__init__(f"{kind}_pool", rank, params, dtypes={"T": dtypes}, has_out=kind == "avg" and rank > 1)

    def drop_redundant(self, args: Arguments) -> None:
        if args["stride"] in ((), args["kernel_size"]):
            args["stride"] = None

    def windows(self, args: Arguments) -> list[tuple[int, int, int, int]]:
        """Kernel, stride, padding and dilation along each axis."""
        stride = args["kernel_size"] if args["stride"] is None else args["stride"]
        values = (args["kernel_size"], stride, args["padding"], args.get("dilation", 1))
        return list(zip(*(per_axis(value, self.rank) for value in values)))

    def pooled(self, sizes: Shape, args: Arguments) -> Shape | None:
        windows = self.windows(args)
        if len(windows) != self.rank or any(stride < 1 for _, stride, _, _ in windows):
            return None
        return tuple(window_count(size, *window, args["ceil_mode"]) for size, window in zip(sizes, windows))

    def terms(self, args: Arguments) -> int:
        return math.prod(per_axis(args["kernel_size"], self.rank))

    def has_empty_window(self, args: Arguments) -> bool:
        """Whether dilation makes some window step over the whole input."""
        shape = self.output_shape(args) if args.get("dilation", 1) != 1 else None
        if shape is None:
            return False
        each_axis = zip(args["input"].shape[-self.rank :], shape[-self.rank :], self.windows(args))
        return any(
            (window * stride - padding) % dilation >= size
            for size, count, (_, stride, padding, dilation) in each_axis
            for window in range(min(count, math.ceil(padding / stride)) if dilation > size else 0)
        )


class AdaptivePool(Pool):
    def __init__(self, kind: str, rank: int) -> None:
        def output_size(value: Any) -> Any:
            several = isinstance(value, (tuple, list))
            return collapse(tuple(map(optional(integer), value)), rank) if several else integer(value)

        super().__init__(f"adaptive_{kind}_pool", rank, {"output_size": Param(output_size)})

    def pooled(self, sizes: Shape, args: Arguments) -> Shape | None:
        wanted = per_axis(args["output_size"], self.rank)
        if len(wanted) != self.rank:
            return None
        return tuple(size if out is None else out for size, out in zip(sizes, wanted))


POOLS = [pool(kind, rank) for pool in (WindowPool, AdaptivePool) for kind in ("avg", "max") for rank in (1, 2, 3)]
OPERATORS = [*POOLS, *LP_POOLS, *MAX_UNPOOLS]
