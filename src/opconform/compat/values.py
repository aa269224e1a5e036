"""Small questions about the values that tests pass around."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

_FAMILIES = re.compile(
    r"conv(?!ert)|pool|pad\dd|constant_pad|^pad$|group_norm|upsample|interpolate|grid_sampl|affine_grid|pixel_.*shuffle"
)


def in_families(name: str) -> bool:
    """Whether a torch function belongs to the five families, by its name alone."""
    return bool(_FAMILIES.search(name))


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_on_npu(tensor: Tensor) -> bool:
    return tensor.device.type == "npu"


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
