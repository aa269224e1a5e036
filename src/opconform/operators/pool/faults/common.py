"""What the faulty pools share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation


def axis_windows(call: Invocation, rank: int) -> list[tuple[int, int, int]]:
    """Kernel, stride and padding along each axis."""
    names = ("kernel_size", "stride" if call.stride else "kernel_size", "padding")
    return list(zip(*(call.each(name, rank) for name in names)))


def window_starts(y: Tensor, axis: int, stride: int, padding: int) -> Tensor:
    """Where the window of each output position starts."""
    return torch.arange(y.shape[axis], device=y.device) * stride - padding


def wrong_indices(call: Invocation, change: Callable[[Tensor, Tensor], Tensor], *, when: object) -> Any:
    """A max pool whose indices are `change(indices, values)`."""
    result = call.correct()
    if not when or not call.return_indices or result[0].numel() == 0:
        return result
    return result[0], change(result[1], result[0].detach())
