"""Which dtypes a call's kernel got under autocast."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from opconform.cases.model import Arguments, tensors_among
from opconform.custom.files import REGISTERED_IN
from opconform.declaration.registry import get_operator
from opconform.intercept import describe_call
from opconform.tensors.values import TORCH_DTYPES


def is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def cast_tensors(op: str, args: Arguments, output: Tensor) -> dict[str, Tensor]:
    """The arguments that autocast converted, as it did. Where it acts, it gives all tensors the output's dtype."""
    floats = {name: tensor for name, tensor in tensors_among(args, Tensor).items() if tensor.is_floating_point()}
    if not (output.is_floating_point() and (_is_lowered(op, output) or _differs_as_written(op, args, output))):
        return {}
    return {name: tensor.to(output.dtype) for name, tensor in floats.items() if tensor.dtype != output.dtype}


def _is_lowered(op: str, output: Tensor) -> bool:
    """The output's dtype would not show that, say, a float32 mask beside half keys was converted too."""
    kind = output.device.type
    return is_autocast(output) and output.dtype == torch.get_autocast_dtype(kind) and _has_autocast_kernel(op, kind)


@cache
def _has_autocast_kernel(op: str, device: str) -> bool:
    name, key = f"aten::{op}", f"Autocast{torch._C._dispatch_key_for_device(device)}"
    is_known = hasattr(torch._C.DispatchKey, key) and torch._C._dispatch_has_kernel(name)
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def _differs_as_written(op: str, args: Arguments, output: Tensor) -> bool:
    """Whether the call, as the program wrote it, is none or gives another dtype."""
    operator, tensors = get_operator(op), tensors_among(args, Tensor)
    variables = {(operator.variable_of(name), each.dtype) for name, each in tensors.items() if each.is_floating_point()}
    is_users_kernel = op in REGISTERED_IN and not hasattr(torch.ops.aten, op)
    if not is_users_kernel and len(variables) > len(dict(variables)):
        return True
    return TORCH_DTYPES[next(iter(describe_call(op, args).results.values())).dtype] != output.dtype
