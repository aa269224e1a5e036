"""Python's subscripts and aten's lists of optional indices, as calls of `index`, `index_put_` and `copy_`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.operators.indexing.subscripts import is_mask
from opconform.operators.spellings import Found, NoComputation, bound

#: A subscript for each dimension in turn, where None takes the whole of one. A mask stands for as many as it has.
Slots = Sequence[Tensor | None]


def _as_positions(slots: Slots) -> list[Tensor | None]:
    """With each mask as the positions at which it is true, as torch's kernels get it."""
    return [
        each for slot in slots for each in (slot.nonzero().unbind(1) if slot is not None and is_mask(slot) else (slot,))
    ]


def without_gaps(input: Tensor, slots: Slots) -> tuple[Tensor, tuple[Tensor, ...]]:
    """An input and indices for its leading dimensions that pick the same elements, in the same arrangement."""
    slots = list(slots)
    while slots and slots[-1] is None:
        slots.pop()
    if any(slot is None for slot in slots):
        slots = _as_positions(slots)
    taken = {dim: slot for dim, slot in enumerate(slots) if slot is not None}
    first, indices = min(taken, default=0), tuple(taken.values())
    if first + len(taken) < len(slots):  # indices that lie apart put their dimensions first
        return input.permute(*taken, *(dim for dim in range(input.dim()) if dim not in taken)), indices
    rank = first + max((each.dim() for each in indices), default=0)
    whole = [torch.arange(input.shape[dim], device=indices[0].device) for dim in range(first)]
    return input, (*(each.view(-1, *[1] * (rank - dim - 1)) for dim, each in enumerate(whole)), *indices)


def _item(item: Any, device: torch.device) -> Any:
    if isinstance(item, (list, tuple, range, np.ndarray)):
        item = torch.as_tensor(item, dtype=None if len(item) else torch.int64, device=device)
    if isinstance(item, bool) or (isinstance(item, Tensor) and not item.dim() and is_mask(item)):
        raise NoComputation  # it adds a dimension
    return item


def _is_advanced(item: Any) -> bool:
    """torch takes a 0-d tensor for a number, and selects by it."""
    return isinstance(item, Tensor) and item.dim() > 0


def _parted(input: Tensor, key: Any) -> tuple[Tensor, Slots]:
    """The view that a subscript's numbers and slices make, and the tensors that then pick from it."""
    is_sequence = isinstance(key, list) and not all(isinstance(each, (int, np.generic)) for each in key)
    items = [_item(each, input.device) for each in (key if isinstance(key, tuple) or is_sequence else (key,))]
    widths = [
        each.dim() if _is_advanced(each) and is_mask(each) else int(each is not None and each is not ...)
        for each in items
    ]
    basic: list[Any] = []
    slots: list[Tensor | None] = []
    for item, width in zip(items, widths):
        basic += [slice(None)] * width if _is_advanced(item) else [item]
        if _is_advanced(item):
            slots.append(item)
        elif item is ...:
            slots += [None] * (input.dim() - sum(widths))
        elif item is None or isinstance(item, slice):
            slots.append(None)
    is_whole = all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in basic)
    return input if is_whole else input[tuple(basic)], slots if any(map(_is_advanced, items)) else ()


def _is_basic(key: Any) -> bool:
    """A quick test, since most subscripts of a program are views."""
    items = key if isinstance(key, tuple) else (key,)
    return all(each is None or each is ... or isinstance(each, (int, slice)) for each in items)


def _replayable(indices: tuple[Tensor, ...], values_rank: int = 0, rest: int = 0) -> tuple[Any, ...]:
    """A case line has other values in a mask, so no other shape may depend on how many of them are true."""
    return indices if len(indices) == 1 and values_rank <= rest else tuple(_as_positions(indices))


def getitem(input: Tensor, key: Any) -> Found:
    view, slots = (input, ()) if _is_basic(key) else _parted(input, key)
    if not slots:
        raise NoComputation
    view, indices = without_gaps(view, slots)
    return bound("index", view, _replayable(indices))


def setitem(input: Tensor, key: Any, value: Any) -> Found:
    view, slots = _parted(input, key)
    if not slots and not isinstance(value, Tensor):
        raise NoComputation  # it is a fill
    values = torch.as_tensor(value, device=input.device, dtype=None if isinstance(value, Tensor) else input.dtype)
    while values.dim() and values.shape[0] == 1 and (slots or values.dim() > view.dim()):
        values = values[0]  # an assignment drops these
    if not slots:
        return copy_into(view, values)
    view, indices = without_gaps(view, slots)
    indices = _replayable(indices, values.dim(), view.dim() - indices[0].dim())
    return bound("index_put_", view, indices, values if values.dim() else values.to(input.device, input.dtype))


def copy_into(input: Tensor, src: Any = None, non_blocking: bool = False, *, other: Any = None) -> Found:
    src = other if src is None else src
    if isinstance(src, Tensor) and (src.device != input.device or _is_same(input, src)):
        raise NoComputation
    return bound("copy_", input, src, non_blocking)


def _is_same(first: Tensor, second: Tensor) -> bool:
    """`x[1:] += 1` ends by assigning a view to itself."""
    forms = [(each.dtype, each.shape, each.stride(), each.storage_offset()) for each in (first, second)]
    return forms[0] == forms[1] and _root(first) is _root(second)


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base
