"""Small questions about the values that tests pass around."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_on_npu(tensor: Tensor) -> bool:
    return tensor.device.type == "npu"


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
