"""Tells the operators that a program computes with from the calls that only make, move or inspect tensors."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from opconform.intercept import torch_name

_BOOKKEEPING = frozenset(
    """arange backward clone copy data device dim element_size empty eye fill full get_device grad item linspace manual_seed
    normal numel numpy ones output_nr rand randint randn randperm random requires_grad resize retain_grad scalar_tensor
    set size storage_offset stride tensor type_as uniform zero zeros as_tensor cpu cuda len bool int float
    half format tolist""".split()  # noqa: SIM905
)
_REFLECTED = {"rsub": "sub", "rdiv": "div", "rtruediv": "div", "truediv": "div", "rpow": "pow", "rmatmul": "matmul"}


@lru_cache(maxsize=4096)
def operator_name(func: Any) -> str | None:
    spelled = torch_name(func)
    name = _REFLECTED.get(spelled.strip("_"), spelled.strip("_"))
    module = getattr(func, "__module__", None) or ""
    if "_ops." in module and not module.endswith((".aten", ".prim", ".profiler")):
        return f"{module.rpartition('.')[2]}::{spelled}"
    if name.removeprefix("new_").removesuffix("_like") in _BOOKKEEPING or name.startswith(("is_", "has_", "set_")):
        return None
    if module == "torch.nn.functional":
        return name
    packet: Any = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"_{name}", None)
    if not hasattr(packet, "overloads") or any(getattr(packet, each).is_view for each in packet.overloads()):
        return None
    return name
