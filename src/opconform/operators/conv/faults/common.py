"""What the faulty convolutions share."""

from __future__ import annotations

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation


def is_unit(call: Invocation, *names: str) -> bool:
    """Whether these per-axis arguments are 1 along every axis."""
    return all(set(call.each(name, call.weight.dim() - 2)) == {1} for name in names)


def bias_alone(call: Invocation, y: Tensor) -> Tensor:
    blank = torch.zeros_like(y)
    return blank if call.bias is None else blank + call.bias.reshape(-1, *[1] * (call.weight.dim() - 2))
