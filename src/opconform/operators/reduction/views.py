"""How the family's faults and alternatives see a call: as a matrix with one row for each slice."""

from __future__ import annotations

import math
from typing import cast

from torch import Tensor

from opconform.declaration.registry import get_operator
from opconform.operators.invocation import Invocation
from opconform.operators.reduction.along import Along


def dims_of(call: Invocation) -> tuple[int, ...]:
    return cast(Along, get_operator(call.op)).dims(call.args) or ()


def length(call: Invocation) -> int:
    return math.prod(call.input.shape[dim] for dim in dims_of(call))


def height(call: Invocation) -> int:
    """The number of slices."""
    return int(call.input.numel()) // max(length(call), 1)


def is_inner(call: Invocation) -> bool:
    """Whether it works along the last dimension."""
    return call.input.dim() - 1 in dims_of(call)


def as_rows(call: Invocation, tensor: Tensor | None = None) -> Tensor:
    """The input, or a tensor with the same slices."""
    tensor, dims = call.input if tensor is None else tensor, dims_of(call)
    return tensor.movedim(dims, tuple(range(-len(dims), 0))).reshape(height(call), -1)


def from_rows(call: Invocation, rows: Tensor) -> Tensor:
    """Undoes `as_rows`. Along one dimension the rows may have another length."""
    dims, shape = dims_of(call), call.input.shape
    kept = [size for dim, size in enumerate(shape) if dim not in dims]
    along = [rows.shape[1]] if len(dims) == 1 else [shape[dim] for dim in dims]
    return rows.reshape(kept + along).movedim(tuple(range(-len(dims), 0)), dims).contiguous()
