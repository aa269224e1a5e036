"""What the faulty products share."""

from __future__ import annotations

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import output_with, zeroed


def sizes(left: Tensor, right: Tensor) -> tuple[int, int, int]:
    """Rows, terms and columns. A vector is one row on the left, and one column on the right."""
    return left.shape[-2] if left.dim() > 1 else 1, left.shape[-1], right.shape[-1] if right.dim() > 1 else 1


def summed_in_half(call: Invocation, left: str, splits: int) -> Tensor:
    """The output, from stretches of the factor `left` whose products are added up in the call's dtype."""
    factor = call.args[left].detach()
    total, step = factor.new_zeros(()), -(-factor.shape[-1] // splits)
    for start in range(0, factor.shape[-1], step):
        stretch = zeroed(zeroed(factor, -1, 0, start), -1, start + step)
        total = (total + output_with(call, **{left: stretch})).to(factor.dtype)
    return total


def has_leading_dimension(tensor: Tensor) -> bool:
    """Whether its rows are dense, with a gap between them."""
    return (
        tensor.dim() > 1
        and min(tensor.shape[-2:]) > 1
        and tensor.stride(-1) == 1 < tensor.stride(-2) / tensor.shape[-1]
    )


def flushed(tensor: Tensor) -> Tensor:
    return tensor.masked_fill(tensor.abs() < torch.finfo(tensor.dtype).tiny, 0)
