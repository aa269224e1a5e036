"""Calls a function that has an operator's torch.nn.functional signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Arguments, Call
from opconform.specs import get_spec
from opconform.specs.base import REQUIRED, Spec

Kernel = Callable[..., Any]


def _npu_convolution(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return (F.conv3d if weight.dim() == 5 else F.conv2d)(input, weight, *args, **kwargs)


#: What torch runs for the operators that torch.nn.functional lacks.
TORCH_FUNCTIONS: dict[str, Kernel] = {"constant_pad_nd": torch.constant_pad_nd, "npu_convolution": _npu_convolution}


def torch_function(op: str) -> Kernel:
    return TORCH_FUNCTIONS.get(op) or getattr(F, op)


def torch_source(call: Call) -> str | None:
    """How a script names torch's function for the call, or None if torch has none."""
    op = f"conv{len(call.tensors['weight'].shape) - 2}d" if call.op == "npu_convolution" else call.op
    if op == "constant_pad_nd":
        return "torch.constant_pad_nd"
    return f"F.{op}" if torch_function(op) is getattr(F, op, None) else None


def split_arguments(op: str, arguments: Arguments, function: Kernel | None = None) -> tuple[list[Any], Arguments]:
    """Required arguments by position, the others by name, and none that has its default.

    Where `function` has its own name for a parameter, that name is used.
    """
    positional, keywords = [], {}
    for name, default, keyword in _passing(get_spec(op), function):
        value = arguments[name]
        if keyword is None:
            positional.append(value)
        elif isinstance(value, Tensor) or value != default or (type(value) is float and value == 0):
            keywords[keyword] = value
    return positional, keywords


def invoke(function: Kernel, op: str, arguments: Arguments) -> Any:
    try:
        hash(function)
        positional, keywords = split_arguments(op, arguments, function)
    except TypeError:
        positional, keywords = split_arguments(op, arguments)
    return function(*positional, **keywords)


@lru_cache(maxsize=256)
def _passing(spec: Spec, function: Kernel | None) -> list[tuple[str, Any, str | None]]:
    """For each parameter: its name, its default, and the keyword to pass it by (None: by position)."""
    try:
        own = list(inspect.signature(function).parameters.values()) if function else []
    except (TypeError, ValueError):
        own = []
    names, own_names = {param.name for param in spec.params}, {param.name for param in own}
    passing: list[tuple[str, Any, str | None]] = []
    for position, param in enumerate(spec.params):
        keyword: str | None = param.name
        twin = own[position] if position < len(own) else None
        if param.default is REQUIRED or spec.name == "npu_convolution":  # torch_npu's has no defaults
            keyword = None
        elif twin and twin.kind in (twin.POSITIONAL_ONLY, twin.POSITIONAL_OR_KEYWORD):
            if twin.kind is twin.POSITIONAL_ONLY or twin.default is twin.empty:
                keyword = None if twin.name == param.name or twin.name not in names else keyword
            elif param.name not in own_names and twin.name not in names:
                keyword = twin.name
        passing.append((param.name, param.default, keyword))
    return passing
