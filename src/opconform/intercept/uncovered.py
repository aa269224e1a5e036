"""Tells the operators that a program computes with from the calls that only make, move or inspect tensors."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from opconform.intercept import torch_name
from opconform.intercept.operators import is_foreign

_BOOKKEEPING = {
    *("arange", "as_tensor", "empty", "eye", "full", "linspace", "ones", "scalar_tensor", "tensor", "zeros"),
    *("fill", "normal", "rand", "randint", "randn", "randperm", "random", "uniform", "zero", "manual_seed"),
    *("bool", "clone", "copy", "cpu", "cuda", "float", "format", "int", "item", "resize", "set", "type_as"),
    *("data", "device", "dim", "dtype", "element_size", "get_device", "len", "numel", "size", "storage_offset"),
    *("backward", "grad", "output_nr", "requires_grad", "retain_grad", "stride", "version"),
    *("empty_strided", "local_scalar_dense", "promote_types", "result_type", "to_copy", "unsafe_view"),
}
_REFLECTED = {"rsub": "sub", "rdiv": "div", "rtruediv": "div", "truediv": "div", "rpow": "pow", "rmatmul": "matmul"}
_REFLECTED |= {"invert": "bitwise_not", **{name: f"bitwise_{name}" for name in ("and", "or", "xor")}}


@lru_cache(maxsize=4096)
def operator_name(func: Any) -> str | None:
    spelled = torch_name(func)
    name = _REFLECTED.get(spelled.strip("_"), spelled.strip("_"))
    module = getattr(func, "__module__", None) or ""
    if is_foreign(func):
        return f"{module.rpartition('.')[2]}::{spelled}"
    if name.removeprefix("new_").removesuffix("_like") in _BOOKKEEPING or name.startswith(("is_", "has_", "set_")):
        return None
    if module == "torch.nn.functional":
        return name
    packet: Any = getattr(torch.ops.aten, name, None) or getattr(torch.ops.aten, f"_{name}", None)
    if not hasattr(packet, "overloads") or any(getattr(packet, each).is_view for each in packet.overloads()):
        return None
    return name
