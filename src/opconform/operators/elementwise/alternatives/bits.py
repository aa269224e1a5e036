"""Comparisons and logic on bit patterns, as integer units do them."""

from __future__ import annotations

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm
from opconform.operators.invocation import Invocation

_MAGNITUDE, _INFINITY = 2**63 - 1, 0x7FF << 52


def _promoted(call: Invocation) -> list[Tensor]:
    dtype = torch.result_type(call.input, call.other)
    wide = (
        torch.as_tensor(each, dtype=torch.float64 if isinstance(each, float) else None) for each in call.args.values()
    )
    return [each.detach().to(dtype) for each in wide]


def _magnitude(x: Tensor) -> Tensor:
    return x.detach().double().view(torch.int64) & _MAGNITUDE


def _key(x: Tensor) -> Tensor:
    """Integers in the order of the values. Both zeros get 0."""
    return torch.where(x.signbit(), -_magnitude(x), _magnitude(x)) if x.is_floating_point() else x.long()


@algorithm("eq", "ne", "lt", "le", "gt", "ge", integers=True)
def compare_by_keys(call: Invocation, shape: Shape) -> Tensor:
    """Compares ordered integer keys, and then masks what a NaN touches."""
    a, b = _promoted(call)
    is_unordered = (_magnitude(a) > _INFINITY) | (_magnitude(b) > _INFINITY)
    ordered = getattr(torch, call.op)(_key(a), _key(b))
    return ordered | is_unordered if call.op == "ne" else ordered & ~is_unordered


@algorithm("isfinite", "logical_not", integers=True)
def classify_by_bits(call: Invocation, shape: Shape) -> Tensor:
    """Looks at the bits without the sign."""
    return _magnitude(call.input) < _INFINITY if call.op == "isfinite" else _magnitude(call.input) == 0


@algorithm("bitwise_and", "bitwise_or", integers=True)
def bitwise_by_de_morgan(call: Invocation, shape: Shape) -> Tensor:
    """Each through the other, on complements."""
    a, b = _promoted(call)
    return ~(~a | ~b) if call.op == "bitwise_and" else ~(~a & ~b)
