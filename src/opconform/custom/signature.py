"""A user's operator in case lines: its parameters and output shape, both read from its reference."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import GRADIENT, Arguments, Shape, TensorSpec
from opconform.errors import UsageError
from opconform.ops.base import OUTPUT
from opconform.ops.invoke import Kernel
from opconform.specs.base import REQUIRED, Param, Spec, tensor
from opconform.tensors.values import TORCH_DTYPES

FAMILY = "custom"
_RESERVED = (OUTPUT, GRADIENT, "return_indices")


def _plain(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(_plain, value))
    if value is not None and type(value) not in (bool, int, float, str):
        raise TypeError("a tensor, or a number, a quoted name, None or a tuple of those")
    return value


def _argument(value: Any) -> Any:
    return tensor(value) if isinstance(value, TensorSpec) else _plain(value)


def _params(name: str, reference: Kernel) -> list[Param]:
    try:
        own = inspect.signature(reference).parameters.values()
    except (TypeError, ValueError):
        raise UsageError(f"{name}: the reference has no signature to read; wrap it in a Python function") from None
    params = []
    for each in own:
        required = each.default is each.empty
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise UsageError(f"{name}: the reference takes {each}; name each parameter")
        if each.kind is each.KEYWORD_ONLY and required:
            raise UsageError(f"{name}: the keyword-only parameter {each.name} needs a default")
        if each.name in _RESERVED:
            raise UsageError(f"{name}: opconform has its own use for the parameter name {each.name!r}; rename it")
        try:
            params.append(Param(each.name, _argument, REQUIRED if required else _plain(each.default)))
        except TypeError:
            raise UsageError(f"{name}: a case line cannot spell the default of {each.name}, {each.default!r}") from None
    return params


class UserSpec(Spec):
    def __init__(self, name: str, reference: Kernel, output_shape: Callable[..., Sequence[int]] | None) -> None:
        super().__init__(name, FAMILY, _params(name, reference))
        self._reference, self._output_shape = reference, output_shape

    def output_shape(self, args: Arguments) -> Shape | None:
        if self._output_shape is not None:
            with suppress(Exception):
                return tuple(map(int, call_with(self._output_shape, _blanks(args, "meta"))))
            return None
        for device in ("meta", "cpu"):  # a reference that reads values cannot run on meta tensors
            with suppress(Exception), torch.no_grad():
                return tuple(call_with(self._reference, _blanks(args, device)).shape)
        return None


def call_with(function: Kernel, args: Arguments) -> Any:
    """Calls `function` with those of the operator's arguments that it names."""
    signature = inspect.signature(function)
    if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        return function(**args)
    bound = signature.bind_partial()
    bound.arguments.update({name: args[name] for name in signature.parameters if name in args})
    return function(*bound.args, **bound.kwargs)


def _blanks(args: Arguments, device: str) -> Arguments:
    """Tensors as the reference gets them, with values that are valid as divisors and as indices."""

    def blank(like: TensorSpec | Tensor) -> Tensor:
        dtype = TORCH_DTYPES[like.dtype] if isinstance(like, TensorSpec) else like.dtype
        value = int(dtype.is_floating_point)
        return torch.full(tuple(like.shape), value, dtype=torch.float64 if value else dtype, device=device)

    return {name: blank(value) if isinstance(value, (TensorSpec, Tensor)) else value for name, value in args.items()}
