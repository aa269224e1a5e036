"""torch's other names for the operators that pick, place, join, select and cast."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opconform.operators.indexing.subscript_spellings import Slots, copy_into, getitem, setitem, without_gaps
from opconform.operators.spellings import Found, NoComputation, Spellings, Translate, bound


def _embedding(
    weight: Any, indices: Any, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Found:
    padding = padding_idx if padding_idx >= 0 else None
    return bound("embedding", indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Found:
    if dim is None:
        return bound("gather", input.flatten(), 0, indices.flatten())
    dim %= input.dim()
    sizes = [first if second == 1 else second for first, second in zip(input.shape, indices.shape)]
    input, indices = (each.expand(*sizes[:dim], -1, *sizes[dim + 1 :]) for each in (input, indices))
    return bound("gather", input, dim, indices.where(indices >= 0, indices + input.shape[dim]))


def _scatter(op: str, input: Any, dim: int, index: Any, src: Any = None, *, value: Any = None, **more: Any) -> Found:
    return bound(op, input, dim, index, value if src is None else src, **more)


def _index(input: Tensor, indices: Slots) -> Found:
    return bound("index", *without_gaps(input, indices))


def _index_put(
    op: str, input: Tensor, indices: Slots, values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Found:
    return bound(op, *without_gaps(input, indices), values, accumulate)


def _join(op: str, tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None) -> Found:
    return bound(op, tuple(tensors), dim if axis is None else axis)


def _hstack(tensors: Sequence[Tensor]) -> Found:
    return _join("cat", [torch.atleast_1d(each) for each in tensors], int(tensors[0].dim() > 1))


def _tile(input: Tensor, *counts: Any, dims: Any = None, repeats: Any = None) -> Found:
    given = next((each for each in (dims, repeats, *counts[:1]) if isinstance(each, (tuple, list))), counts)
    return bound("tile", input, tuple(given))


def _where_method(input: Tensor, condition: Tensor, other: Any) -> Found:
    return bound("where", condition, input, other)


def _clone(input: Tensor, dtype: torch.dtype | None = None, *, memory_format: Any = None) -> Found:
    """A cast or a copy is `copy_` into a new tensor."""
    target = torch.zeros_like(input, dtype=dtype, memory_format=memory_format or torch.preserve_format)
    return bound("copy_", target, input)


def _cast(dtype: torch.dtype, input: Tensor, *, memory_format: Any = None) -> Found:
    is_laid_out = memory_format in (None, torch.preserve_format) or input.is_contiguous(memory_format=memory_format)
    if dtype == input.dtype and is_laid_out:
        raise NoComputation
    return _clone(input, dtype, memory_format=memory_format)


def _contiguous(input: Tensor, memory_format: Any = torch.contiguous_format) -> Found:
    return _cast(input.dtype, input, memory_format=memory_format)


def _to(input: Tensor, *args: Any, copy: bool = False, memory_format: Any = None, **kwargs: Any) -> Found:
    """It takes a dtype, a device and a tensor to follow, in several orders."""
    dtype, flags = input.dtype, [each for each in args if isinstance(each, bool)]
    for each in (*args, *kwargs.values()):
        if isinstance(each, (Tensor, torch.dtype)):
            dtype = each.dtype if isinstance(each, Tensor) else each
        if isinstance(each, (Tensor, torch.device, str)) or type(each) is int:
            _require_device(input, each.device if isinstance(each, Tensor) else each)
    if copy or any(flags[1:]):
        return _clone(input, dtype, memory_format=memory_format)
    return _cast(dtype, input, memory_format=memory_format)


def _require_device(input: Tensor, device: torch.device | str | int) -> None:
    if isinstance(device, int):
        stays = input.device.index == device
    else:
        device = torch.device(device)
        stays = device.type == input.device.type and device.index in (None, input.device.index)
    if not stays:
        raise NoComputation


def _type(input: Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Found:
    """Without a dtype it only names the tensor's type. A class such as `torch.FloatTensor` also names a device."""
    if isinstance(dtype, torch.dtype):
        return _cast(dtype, input, **kwargs)
    if getattr(dtype, "is_cuda", None) != input.is_cuda:
        raise NoComputation
    return _cast(dtype.dtype, input, **kwargs)


_CASTS = {
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "char": torch.int8,
    "byte": torch.uint8,
    "bool": torch.bool,
}
_NATIVE: dict[str, Translate] = {
    "embedding": _embedding,
    "take_along_dim": _take_along_dim,
    **{name: partial(_scatter, name) for name in ("scatter", "scatter_")},
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    **dict.fromkeys(("index_put", "_unsafe_index_put"), partial(_index_put, "index_put")),
    **dict.fromkeys(("index_put_", "_index_put_impl_"), partial(_index_put, "index_put_")),
    "__getitem__": getitem,
    "__setitem__": setitem,
    **dict.fromkeys(("cat", "concat", "concatenate"), partial(_join, "cat")),
    "stack": partial(_join, "stack"),
    "hstack": _hstack,
    **dict.fromkeys(("vstack", "row_stack"), lambda tensors: _join("cat", [torch.atleast_2d(x) for x in tensors])),
    "dstack": lambda tensors: _join("cat", [torch.atleast_3d(each) for each in tensors], 2),
    **dict.fromkeys(("tile", "repeat"), _tile),
    "copy_": copy_into,
    "clone": _clone,
    "contiguous": _contiguous,
    **dict.fromkeys(("to", "type_as"), _to),
    "_to_copy": partial(_to, copy=True),
    "type": _type,
    **{name: partial(_cast, dtype) for name, dtype in _CASTS.items()},
}

SPELLINGS = Spellings(
    native=_NATIVE,
    methods={"where": _where_method},
)
