"""A call as named features, which expectations match and the shrinker changes one at a time."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opconform.cases.geometry import restride
from opconform.cases.model import GRADIENT, Call, Grad, TensorSpec
from opconform.errors import CaseError
from opconform.specs.base import REQUIRED
from opconform.specs.calls import replace_call
from opconform.specs.registry import get_spec

DTYPE, BACKWARD, WRT, RANK = "dtype", "backward", "wrt", "rank"
LAYOUT, DATA = " layout", " data"
#: The sizes of a plain call, as far as its arguments allow.
PLAIN_SIZES = (8, 4, 2)


def extents(call: Call) -> dict[str, int]:
    """Empty where the arguments do not fit together, since resizing would repair them."""
    return {} if call.output_shape is None or call.rejects else get_spec(call.op).extents(call.args)


def options(call: Call) -> dict[str, Any]:
    """The arguments that are neither tensors nor extents."""
    sizes = {*extents(call), *get_spec(call.op).sizing}
    return {name: value for name, value in call.args.items() if name not in sizes and name not in call.tensors}


def optional_tensors(call: Call) -> list[str]:
    return [param.name for param in get_spec(call.op).params if param.name in call.tensors and param.default is None]


def features(call: Call) -> dict[str, Any]:
    """A tensor argument stands for whether it is given; its layout and its data are features of their own."""
    found: dict[str, Any] = {DTYPE: call.input.dtype, BACKWARD: call.grad is not None, RANK: len(call.input.shape)}
    found |= {name: True if isinstance(value, TensorSpec) else value for name, value in call.args.items()}
    for name, tensor in call.all_tensors.items():
        found[name + LAYOUT], found[name + DATA] = tensor.layout, tensor.fill
    return found | extents(call)


def default_of(call: Call, option: str) -> Any:
    """REQUIRED if it has none."""
    return next((param.default for param in get_spec(call.op).params if param.name == option), REQUIRED)


def changed(call: Call, changes: dict[str, Any]) -> Call:
    """`call` with other values for some features. Raises `CaseError` if that is no call."""
    sizes, args, grad = extents(call), dict(call.args), call.grad
    if sizes.keys() & changes.keys():
        args = get_spec(call.op).resized(args, {name: changes.get(name, size) for name, size in sizes.items()})
    for name, value in changes.items():
        tensor = name.rpartition(" ")[0]
        if name == DTYPE:
            args |= {each: replace(args[each], dtype=value) for each in call.tensors if args[each] is not None}
        elif name == BACKWARD:
            grad = (grad or Grad()) if value else None
        elif name == WRT:
            grad = grad and replace(grad, wrt=value)
        elif name.endswith((LAYOUT, DATA)):
            fields: dict[str, Any] = {"layout": value, "strides": None} if name.endswith(LAYOUT) else {"fill": value}
            if tensor == GRADIENT:
                grad = grad and replace(grad, **fields)
            elif args.get(tensor) is not None:
                args[tensor] = replace(args[tensor], **fields)
        elif name in args and name not in sizes:
            args[name] = value
    if grad and grad.wrt:
        grad = replace(grad, wrt=tuple(name for name in grad.wrt if args[name] is not None) or None)
    shape = replace_call(call, args, grad=None).output_shape
    if shape is None and not call.rejects and call.output_shape is not None:
        raise CaseError("the arguments do not fit together")
    if grad and grad.strides and shape and call.output_shape and shape != call.output_shape:
        grad = replace(grad, strides=restride(call.output_shape, grad.strides, shape))
    return replace_call(call, args, grad=grad)


def plain_call(call: Call) -> Call:
    """A small forward call of the same operator, with as little that is unusual as its arguments allow."""
    steps: list[dict[str, Any]] = [{BACKWARD: False}, {DTYPE: "f32"}]
    steps += [{name + LAYOUT: "contiguous", name + DATA: None} for name in call.tensors]
    defaults = {name: default_of(call, name) for name in (*options(call), *optional_tensors(call))}
    steps += [{name: value} for name, value in defaults.items() if value is not REQUIRED]
    sizes = extents(call)
    steps += [{name: max(min(size, limit), 1)} for limit in PLAIN_SIZES for name, size in sizes.items()]
    call = replace_call(call, repeat=1)
    for changes in steps:
        with suppress(CaseError, ArithmeticError, ValueError):
            plainer = changed(call, changes)
            if math.prod(plainer.output_shape or (0,)) >= min(math.prod(call.output_shape or (0,)), 2):
                call = plainer
    return call
