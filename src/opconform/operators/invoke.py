"""Calls a function that has an operator's signature."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Call, DtypeName, TensorSpec, with_tensors
from opconform.cases.names import OUT
from opconform.declaration.operator import Operator
from opconform.declaration.params import REQUIRED
from opconform.declaration.registry import get_operator
from opconform.tensors.values import DTYPE_NAMES, TORCH_DTYPES

Kernel = Callable[..., Any]

#: What torch devices run for those users' operators that name no torch function: the reference.
USER_FUNCTIONS: dict[Operator, Kernel] = {}


def torch_function(op: str | Operator, args: Arguments) -> Kernel:
    """What torch runs for a call with these arguments."""
    operator = get_operator(op) if isinstance(op, str) else op
    return USER_FUNCTIONS.get(operator) or resolved(operator.torch_name(args))


def torch_source(call: Call) -> str | None:
    """How a script spells the function that torch runs. None for a user's operator that names none."""
    operator = get_operator(call.op)
    return None if operator in USER_FUNCTIONS else operator.torch_name(call.args).replace("torch.nn.functional.", "F.")


@cache
def _place(name: str) -> tuple[Any, str]:
    owner, _, attribute = name.rpartition(".")
    return resolve_name(owner), attribute


def resolved(name: str) -> Kernel:
    """The function with this dotted name, as it is now: a backend may have replaced it."""
    return getattr(*_place(name))


def real_arguments(args: Arguments, tensors: Mapping[str, Any]) -> Arguments:
    """A call's `args` as a kernel gets them: with these tensors, by name, and with torch's dtypes."""
    real = with_tensors(args, tensors)
    for name, value in args.items():
        if type(value) is DtypeName:
            real[name] = TORCH_DTYPES[value.name]
    return real


def spelled_arguments(args: Arguments, specs: Mapping[str, TensorSpec]) -> Arguments:
    """Real arguments as a case line has them: with these tensors, by name, and with the names of dtypes."""
    dtypes = {name: DtypeName(DTYPE_NAMES[each]) for name, each in args.items() if isinstance(each, torch.dtype)}
    return with_tensors(args, specs) | dtypes


def takes_out(function: Kernel) -> bool:
    """Whether it names `out` among its parameters. torch's compiled functions do not show theirs, and do take it."""
    try:
        return OUT in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return inspect.isbuiltin(function) and (function.__module__ or "").partition(".")[0] == "torch"


def split_arguments(
    op: str | Operator, arguments: Arguments, function: Kernel | None = None
) -> tuple[list[Any], Arguments]:
    """Required arguments by position, the others by name, and none that has its default.

    Where `function` has its own name for a parameter, that name is used.
    """
    positional, keywords = [], {}
    operator = get_operator(op) if isinstance(op, str) else op
    stated = operator.stated_defaults(arguments)
    for name, default, keyword in _passing(operator, function):
        value = arguments[name]
        if keyword is None:
            positional.append(value)
        elif name in stated or isinstance(value, Tensor) or value != default or (type(value) is float and value == 0):
            keywords[keyword] = value
    if operator.has_out and arguments.get(OUT) is not None:
        keywords[OUT] = arguments[OUT]
    return positional, keywords


def invoke(function: Kernel, op: str | Operator, arguments: Arguments) -> Any:
    try:
        hash(function)
        positional, keywords = split_arguments(op, arguments, function)
    except TypeError:
        positional, keywords = split_arguments(op, arguments)
    return function(*positional, **keywords)


@lru_cache(maxsize=256)
def _passing(operator: Operator, function: Kernel | None) -> list[tuple[str, Any, str | None]]:
    """For each parameter: its name, its default, and the keyword to pass it by (None: by position)."""
    try:
        own = list(inspect.signature(function).parameters.values()) if function else []
    except (TypeError, ValueError):
        own = []
    names, own_names = {*operator.params, OUT}, {param.name for param in own}
    passing: list[tuple[str, Any, str | None]] = []
    for position, (name, param) in enumerate(operator.params.items()):
        keyword: str | None = name
        twin = own[position] if position < len(own) else None
        if param.default is REQUIRED or not operator.takes_keywords:
            keyword = None
        elif twin and twin.kind in (twin.POSITIONAL_ONLY, twin.POSITIONAL_OR_KEYWORD):
            if twin.kind is twin.POSITIONAL_ONLY or twin.default is twin.empty:
                keyword = None if twin.name == name or twin.name not in names else keyword
            elif name not in own_names and twin.name not in names:
                keyword = twin.name
        passing.append((name, param.default, keyword))
    return passing
