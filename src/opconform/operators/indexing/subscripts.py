"""The declaration of `x[i, j]` and of assignment to it, where a subscript is a tensor of positions or a mask."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from opconform.cases.geometry import geometry, may_overlap
from opconform.cases.model import Arguments, Fill, Shape, TensorSpec
from opconform.cases.names import OUTPUT, member_name
from opconform.declaration.binding import Binder, Binding
from opconform.operators.indexing.base import Moving, broadcast

#: A mask's values decide the result's shape, so they must follow from its line. The period is a prime.
PLAIN_MASK = Fill("values", (1, 0, 0, 1, 1, 1, 0, 1, 0, 0, 0, 1, 0))


def is_mask(subscript: Any) -> bool:
    return str(subscript.dtype) in ("bool", "u8", "torch.bool", "torch.uint8")


def true_count(mask: Any) -> int | None:
    """Of a real mask, or of one whose line tells."""
    if not isinstance(mask, TensorSpec):
        return int(mask.count_nonzero())
    fill = mask.fill or PLAIN_MASK
    if fill.kind == "ints" and (fill.args[0] > 0 or fill.args[1] == 0):
        return mask.numel * (fill.args[0] > 0)
    strides = geometry(mask.shape, mask.layout, mask.strides).strides
    drawn = tuple(size if step else min(size, 1) for size, step in zip(mask.shape, strides))
    if fill.kind != "values" or may_overlap(drawn, strides):
        return None
    periods, rest = divmod(math.prod(drawn), len(fill.args))
    count = periods * sum(map(bool, fill.args)) + sum(map(bool, fill.args[:rest]))
    return count * mask.numel // max(math.prod(drawn), 1)


def _placed(args: Arguments) -> Iterator[tuple[str, Any, Shape]]:
    """Each subscript by name, with the sizes of the input's dimensions that it takes up."""
    start = 0
    for at, subscript in enumerate(args["indices"]):
        width = len(subscript.shape) if is_mask(subscript) else 1
        yield member_name("indices", at), subscript, tuple(args["input"].shape[start : start + width])
        start += width


def picked_shape(args: Arguments) -> Shape | None:
    """The shape of `input[indices]`."""
    shapes, taken = [], 0
    for _, subscript, sizes in _placed(args):
        count = true_count(subscript) if is_mask(subscript) else 0
        if not sizes or count is None or (is_mask(subscript) and sizes != tuple(subscript.shape)):
            return None
        shapes.append((count,) if is_mask(subscript) else tuple(subscript.shape))
        taken += len(sizes)
    picks = broadcast(*shapes)
    return None if picks is None else (*picks, *args["input"].shape[taken:])


class _PositionsOnly(Binder):
    def bind(self, args: Arguments) -> Binding | None:
        return None if any(map(is_mask, args["indices"])) else super().bind(args)


class Subscripting(Moving):
    wraps = True

    def __init__(self, name: str, **declaration: Any) -> None:
        super().__init__(name, **declaration)
        self.tensor_params["indices"].broadcasts, self.tensor_params["indices"].differentiable = True, False
        self.binder = _PositionsOnly(self.params, self.patterns, self.axes)

    def reaches(self, args: Arguments) -> dict[str, int]:
        return {name: sizes[0] for name, subscript, sizes in _placed(args) if sizes and not is_mask(subscript)}

    def plain_fill(self, tensor: str, args: Arguments) -> Fill | None:
        masks = [name for name, subscript, _ in _placed(args) if is_mask(subscript)]
        return PLAIN_MASK if tensor in masks else super().plain_fill(tensor, args)

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        if (picked := picked_shape(args)) is None or not self.is_in_range(args):
            return None
        if "values" not in args:
            return {OUTPUT: picked}
        return {OUTPUT: tuple(args["input"].shape)} if broadcast(picked, args["values"].shape) == picked else None

    def scratch(self, args: Arguments) -> float:
        """Values that are broadcast may be written far more often than the input has elements."""
        if "values" not in args:
            return 0
        return 4 * math.prod(picked_shape(args) or ()) / max(math.prod(args["input"].shape), 1)
