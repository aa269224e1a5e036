"""What the elementwise faults share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import wrong_output

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def has_dtype(value: Any, *dtypes: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype in dtypes


def computed_as(call: Invocation, formula: Any, *, when: object) -> Any:
    """The output is `formula` of the input in float32."""
    is_narrow = has_dtype(call.input, torch.float32, torch.float16, torch.bfloat16)
    return wrong_output(call, lambda right: formula(call.input.float()), when=when and is_narrow)
