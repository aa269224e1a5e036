"""Max unpooling."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opconform.cases.model import Arguments, Fill, Shape
from opconform.declaration import Computed, Independent, Operator, Output, Param, Tensor, Windowed
from opconform.declaration.operator import COPY_DATA
from opconform.declaration.readers import integers, one_or_each, per_axis


class MaxUnpool(Operator):
    """Its indices count through one plane of the output, which is no axis of an argument."""

    def __init__(self, rank: int) -> None:
        def output_size(value: Any) -> tuple[int, ...]:
            sizes = integers(value)
            return sizes[2:] if len(sizes) == rank + 2 else sizes  # torch ignores a batch and channels there

        self.rank, each = rank, one_or_each(rank)
        super().__init__(
            f"max_unpool{rank}d",
            params={
                "input": Tensor("*batch channels *space"),
                "indices": Tensor("*batch channels *space", "i64", differentiable=False),
                "kernel_size": Param(each),
                "stride": Param(each, None),
                "padding": Param(each, 0, least=0),
                "output_size": Param(output_size, None),
            },
            results={"output": Output("*batch channels *unpooled")},
            axes={
                "batch": Independent(ranks=(1, 0)),
                "channels": Independent(),
                "space": Windowed(ranks=(rank,)),
                "unpooled": Computed(lambda args, axes: self._unpooled(args)),
            },
            data=COPY_DATA,
            has_second_derivative=False,
        )

    def _strides(self, args: Arguments) -> Shape:
        return per_axis(args["kernel_size"] if args["stride"] is None else args["stride"], self.rank)

    def default_sizes(self, args: Arguments) -> Shape:
        kernels, paddings = per_axis(args["kernel_size"], self.rank), per_axis(args["padding"], self.rank)
        axes = zip(args["input"].shape[-self.rank :], kernels, self._strides(args), paddings)
        return tuple((size - 1) * stride + kernel - 2 * padding for size, kernel, stride, padding in axes)

    def _unpooled(self, args: Arguments) -> Shape | None:
        default, wanted = self.default_sizes(args), args["output_size"]
        if len(default) != self.rank or wanted is None:
            return default if len(default) == self.rank else None
        is_near = all(abs(size - usual) < stride for size, usual, stride in zip(wanted, default, self._strides(args)))
        return tuple(wanted) if is_near and len(wanted) == self.rank else None

    def drop_redundant(self, args: Arguments) -> None:
        if args["stride"] == args["kernel_size"]:
            args["stride"] = None

    def plain_fill(self, tensor: str, args: Arguments) -> Fill | None:
        if tensor != "indices":
            return None
        return Fill("ints", (0, max(math.prod(self._unpooled(args) or (1,)) - 1, 0)))

    def canonical(self, args: Arguments) -> Arguments:
        checked = super().canonical(args)
        if checked["indices"].fill is None and checked["indices"].dtype == "i64":
            checked["indices"] = replace(checked["indices"], fill=self.plain_fill("indices", checked))
        return checked

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        """`output_size` keeps its distance from the default, and indices that reach anywhere still do."""
        new = super().resized(args, extents)
        if args["output_size"] is not None:
            moves = zip(args["output_size"], self.default_sizes(args), self.default_sizes(new))
            new["output_size"] = tuple(size - before + after for size, before, after in moves)
        if args["indices"].fill == self.plain_fill("indices", args):
            new["indices"] = replace(new["indices"], fill=self.plain_fill("indices", new))
        return new

    def with_fitting_out(self, args: Arguments) -> Arguments:
        """With indices that lie in the output again, after other arguments changed."""
        fill, plane = args["indices"].fill, self._unpooled(args)
        if fill is None or fill.kind not in ("ints", "values") or plane is None:
            return args
        inside = Fill(fill.kind, tuple(min(each, max(math.prod(plane) - 1, 0)) for each in fill.args))
        return {**args, "indices": replace(args["indices"], fill=inside)}


MAX_UNPOOLS = [MaxUnpool(rank) for rank in (1, 2, 3)]
