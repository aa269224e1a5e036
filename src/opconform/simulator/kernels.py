"""The device's arithmetic: torch's CPU kernels, kept off their half-precision and strided paths."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opconform.operators.families import import_from_families
from opconform.operators.simulated import Simulated
from opconform.simulator.internals import without_convolution_libraries
from opconform.simulator.state import CONV_HF32, state

Kernel = Callable[..., Any]

HALVES = (torch.float16, torch.bfloat16)

_FAMILIES: list[Simulated] = [module.SIMULATED for module in import_from_families("simulated")]
_DENSE = re.compile("|".join(pattern for each in _FAMILIES for pattern in each.dense))
_WIDENED = re.compile("|".join(pattern for each in _FAMILIES for pattern in each.widened))
_MIXED = {name for each in _FAMILIES for name in each.mixed}
_MENDED = {name: mend for each in _FAMILIES for name, mend in each.mended.items()}
#: Operators, or derivatives of theirs, that torch builds from several others, each with a rounding of its own.
ROUNDED_IN_STEPS = [name for each in _FAMILIES for name in each.rounded_once]
#: A convolution is small up to so many samples times groups, and so many input elements times weights.
_SMALL_PRODUCTS, _SMALL_WORK = 256, 2**34

_HF32_DROPPED_BITS = 13  # as in TF32


def host_kernel(operator: Kernel, schema: torch.FunctionSchema) -> Kernel:
    """What computes an operator on host tensors."""
    name = schema.name.removeprefix("aten::")
    if _DENSE.fullmatch(name):
        return _on_dense_operands(operator, schema, widen=False)
    if name in _MENDED:
        operator = _MENDED[name](operator)
    if not _WIDENED.fullmatch(name):
        return operator
    kernel = _on_dense_operands(operator, schema, widen=True)
    if name in ("convolution", "convolution_backward") and not schema.overload_name:
        backward = name.endswith("backward")
        return _with_hf32(_by_plain_loops(kernel, backward=backward), backward=backward)
    return kernel


def rounded_once(name: str, composite: Kernel) -> Kernel:
    """`composite` between differentiable casts to float32 and back, so that its gradients are rounded once too."""

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        is_mixed = name in _MIXED and all(each.dtype == torch.float32 for each in args[1:] if torch.is_tensor(each))
        half = _shared_half(args[:1] if is_mixed else args)
        if half is None:
            return composite(*args, **kwargs)
        return composite(*(arg.float() if _has_dtype(arg, half) else arg for arg in args), **kwargs).to(half)

    return kernel


def _has_dtype(value: Any, dtype: torch.dtype | None) -> bool:
    return isinstance(value, Tensor) and value.dtype == dtype


def _shared_half(operands: Iterable[Any]) -> torch.dtype | None:
    """The half dtype of all floating operands. A mixture is left alone, for torch to accept or refuse."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Tensor) and operand.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 and not dtypes.isdisjoint(HALVES) else None


def _dense(value: Any, half: torch.dtype | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.dtype == half:
        value = value.to(torch.float32, memory_format=torch.contiguous_format)
    value = value.contiguous()
    # A contiguous tensor keeps any stride on a dimension of size 1, and torch picks channels-last kernels by those.
    return value.view(-1).view(value.shape) if 1 in value.shape else value


def _on_dense_operands(operator: Kernel, schema: torch.FunctionSchema, *, widen: bool) -> Kernel:
    arguments = schema.arguments
    # Batch norm updates its running statistics without saying so in its schema.
    written = [(at, arg.name) for at, arg in enumerate(arguments) if arg.is_write or arg.name.startswith("running_")]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        half = _shared_half((*args, *kwargs.values())) if widen and kwargs.get("dtype") is None else None
        dense_args = [_dense(arg, half) for arg in args]
        dense_kwargs = {name: _dense(arg, half) for name, arg in kwargs.items()}
        result = operator(*dense_args, **dense_kwargs)
        for at, name in written:
            target, value = (args[at], dense_args[at]) if at < len(args) else (kwargs.get(name), dense_kwargs.get(name))
            if not (isinstance(target, Tensor) and isinstance(value, Tensor)):
                continue
            if target.shape != value.shape or target.data_ptr() != value.data_ptr():
                (target if target.shape == value.shape else target.resize_(value.shape)).copy_(value)
        if half is None:
            return result
        if isinstance(result, Tensor):
            return _narrow(result, half)
        return result and tuple(_narrow(part, half) for part in result)

    return kernel


def _narrow(value: Any, half: torch.dtype) -> Any:
    return value.to(half) if _has_dtype(value, torch.float32) else value


def _by_plain_loops(convolution: Kernel, *, backward: bool) -> Kernel:
    """oneDNN compiles a kernel for each new shape, which takes longer than a small convolution does."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        x, weight, groups = (args[1], args[2], args[9]) if backward else (args[0], args[1], args[8])
        if x.dim() == 0 or len(x) * groups > _SMALL_PRODUCTS or x.numel() * weight.numel() > _SMALL_WORK:
            return convolution(*args, **kwargs)
        with without_convolution_libraries():
            return convolution(*args, **kwargs)

    return kernel


def _with_hf32(convolution: Kernel, *, backward: bool) -> Kernel:
    factors = 3 if backward else 2  # the incoming gradient, if any, the input and the weight

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not (state.settings.hf32_rounds and state.is_on(CONV_HF32) and args[0].dtype == torch.float32):
            return convolution(*args, **kwargs)
        result = convolution(*map(_to_hf32, args[:factors]), *args[factors:], **kwargs)
        if backward and result[2] is not None:  # the bias's gradient is a plain sum, with no product to shorten
            return *result[:2], args[0].sum([0, *range(2, args[0].dim())])
        return result

    return kernel


def _to_hf32(tensor: Tensor) -> Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    step = 1 << _HF32_DROPPED_BITS
    rounded = ((tensor.view(torch.int32) + step // 2) & -step).view(torch.float32)
    return torch.where(tensor.isfinite(), rounded, tensor)
