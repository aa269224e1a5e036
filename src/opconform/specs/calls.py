"""Makes calls, each with its canonical line."""

from __future__ import annotations

import math
from typing import Any

from opconform.cases.canonical import MAX_ELEMENTS, canonical_tensor
from opconform.cases.model import Arguments, Call, Grad, Shape, TensorSpec, literal
from opconform.errors import CaseError, suggest
from opconform.specs.base import REQUIRED, Spec
from opconform.specs.registry import get_spec

MAX_REPEAT = 10_000


def make_call(op: str, args: Arguments, *, grad: Grad | None = None, rejects: bool = False, repeat: int = 1) -> Call:
    """A checked, canonical call. `args` goes by name and may leave out defaults. Raises `CaseError`."""
    spec = get_spec(op)
    args = spec.canonical(spec.bind((), args))
    tensors = {name: value for name, value in args.items() if isinstance(value, TensorSpec)}
    if not tensors:
        raise CaseError(f"{op} needs at least one tensor, such as f32[2,3]")
    shape = spec.output_shape(args)
    if shape is not None and math.prod(shape) > MAX_ELEMENTS:
        raise CaseError(f"the output {list(shape)} is too large: the limit is 2^40 elements")
    text = f"{op}({', '.join(_spelled(spec, args))})"
    if grad is not None:
        if rejects:
            raise CaseError("rejects() takes a forward call; drop the grad()")
        grad, extras = _canonical_grad(grad, tensors, shape)
        text = f"grad({', '.join([text, *extras])})"
    if rejects:
        text = f"rejects({text})"
    if not 1 <= repeat <= MAX_REPEAT:
        raise CaseError(f"repeat() takes a count from 1 to {MAX_REPEAT}")
    if repeat > 1:
        text = f"repeat({text}, {repeat})"
    return Call(text, op, args, tensors, shape, grad, rejects, repeat)


def replace_call(call: Call, args: Arguments | None = None, **changes: Any) -> Call:
    """`call` with some arguments changed, or its `grad`, `rejects` or `repeat`."""
    options: dict[str, Any] = {"grad": call.grad, "rejects": call.rejects, "repeat": call.repeat, **changes}
    return make_call(call.op, {**call.args, **(args or {})}, **options)


def _spelled(spec: Spec, args: Arguments) -> list[str]:
    """Required arguments, and tensors that follow them without a gap, by position; the rest by name."""
    parts: list[str] = []
    for position, param in enumerate(spec.params):
        value = args[param.name]
        if value is param.default or (value == param.default and literal(value) == literal(param.default)):
            continue
        by_position = len(parts) == position and (param.default is REQUIRED or isinstance(value, TensorSpec))
        by_position = by_position and not (parts and parts[-1].startswith(f"{spec.params[position - 1].name}="))
        parts.append(literal(value) if by_position else f"{param.name}={literal(value)}")
    return parts


def _canonical_grad(grad: Grad, tensors: dict[str, TensorSpec], shape: Shape | None) -> tuple[Grad, list[str]]:
    first = next(iter(tensors.values()))
    if not first.is_float:
        raise CaseError(f"grad() needs a floating-point input, not {first.dtype}")
    floats = tuple(name for name, tensor in tensors.items() if tensor.is_float)
    for name in grad.wrt or ():
        if name not in floats:
            raise CaseError(f"wrt names {name!r}, which is not a tensor of this call; {suggest(name, floats)}")
    wrt = tuple(name for name in floats if name in (grad.wrt or floats))
    gradient = TensorSpec(first.dtype, shape or (), grad.layout, grad.fill, grad.strides)
    if shape is not None:
        gradient = canonical_tensor(gradient)
    extras = [".".join(gradient.modifiers())] if gradient.modifiers() else []
    if wrt != floats:
        extras.append(f"wrt={literal(wrt[0] if len(wrt) == 1 else wrt)}")
    return Grad(grad.layout, gradient.fill, grad.strides, None if wrt == floats else wrt), extras
