"""Makes calls, each with its canonical line."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from opconform.cases.canonical import MAX_ELEMENTS, canonical_tensor
from opconform.cases.geometry import geometry, may_overlap
from opconform.cases.model import Arguments, Call, Grad, ResultSpec, Shape, TensorSpec, literal, tensors_among
from opconform.cases.names import OUT, OUTPUT
from opconform.declaration.operator import Operator
from opconform.declaration.params import REQUIRED
from opconform.declaration.registry import get_operator
from opconform.errors import CaseError, suggest

MAX_REPEAT = 10_000


def make_call(op: str, args: Arguments, *, grad: Grad | None = None, rejects: bool = False, repeat: int = 1) -> Call:
    """A checked, canonical call. `args` goes by name and may leave out defaults. Raises `CaseError`."""
    operator = get_operator(op)
    args = operator.canonical(operator.bind((), args))
    tensors = tensors_among(args)
    if not tensors:
        raise CaseError(f"{op} needs at least one tensor, such as f32[2,3]")
    results = operator.result_specs(args)
    for result in results.values():
        if result.shape is not None and math.prod(result.shape) > MAX_ELEMENTS:
            raise CaseError(f"the output {list(result.shape)} is too large: the limit is 2^40 elements")
        if result.written_to and not rejects:
            _check_destination(op, result, tensors)
    if not rejects:
        operator.check_dtypes(tensors)
    text = f"{op}({', '.join(_spelled(operator, args))})"
    wrt: tuple[str, ...] = ()
    if grad is not None:
        if rejects:
            raise CaseError("rejects() takes a forward call; drop the grad()")
        grad, wrt, text = _with_grad(operator, grad, tensors, results, text)
    if rejects:
        text = f"rejects({text})"
    if not 1 <= repeat <= MAX_REPEAT:
        raise CaseError(f"repeat() takes a count from 1 to {MAX_REPEAT}")
    if repeat > 1:
        text = f"repeat({text}, {repeat})"
    dtype = operator.main_dtype(args)
    return Call(text, op, args, tensors, results[OUTPUT].shape, grad, rejects, repeat, results, dtype, wrt)


def replace_call(call: Call, args: Arguments | None = None, **changes: Any) -> Call:
    """`call` with some arguments changed, or its `grad`, `rejects` or `repeat`."""
    options: dict[str, Any] = {"grad": call.grad, "rejects": call.rejects, "repeat": call.repeat, **changes}
    return make_call(call.op, {**call.args, **(args or {})}, **options)


def _spelled(operator: Operator, args: Arguments) -> list[str]:
    """Required arguments, and tensors that follow them without a gap, by position; the rest by name."""
    parts: list[str] = []
    by_position = True
    for name, value in args.items():
        default = operator.default_of(name)
        if value is default or (value == default and literal(value) == literal(default)):
            by_position = False
            continue
        by_position = by_position and name in operator.params
        by_position = by_position and (default is REQUIRED or isinstance(value, TensorSpec))
        parts.append(literal(value) if by_position else f"{name}={literal(value)}")
    return parts


def _check_destination(op: str, result: ResultSpec, tensors: dict[str, TensorSpec]) -> None:
    name = result.written_to
    if name not in tensors:
        raise CaseError(f"{op}: {name} must be a tensor, since the result is written into it")
    tensor = tensors[name]
    if result.shape is not None and (tensor.dtype, tensor.shape) != (result.dtype, result.shape):
        raise CaseError(f"{op}: {name} must hold the result, {TensorSpec(result.dtype, result.shape)}, but is {tensor}")
    if may_overlap(tensor.shape, geometry(tensor.shape, tensor.layout, tensor.strides).strides):
        raise CaseError(f"{op}: {name} is written, so no two of its elements may share memory as in {tensor}")


def _with_grad(
    operator: Operator, grad: Grad, tensors: dict[str, TensorSpec], results: dict[str, ResultSpec], text: str
) -> tuple[Grad, tuple[str, ...], str]:
    """The canonical `grad`, the tensors that it differentiates by, and `text` inside it."""
    if operator.has_out and OUT in tensors:
        raise CaseError("grad() does not go with out=, which autograd refuses")
    floats = operator.differentiable(tensors, results)
    output = next((each for each in results.values() if each.differentiable), None)
    if not floats:
        raise CaseError(f"grad() needs a floating-point input, not {next(iter(tensors.values())).dtype}")
    if output is None:
        raise CaseError(f"grad() needs a floating-point input and result, but the result is {results[OUTPUT].dtype}")
    for name in grad.wrt or ():
        if name not in floats:
            raise CaseError(f"wrt names {name!r}, which is not a tensor of this call; {suggest(name, floats)}")
    wrt = tuple(name for name in floats if name in (grad.wrt or floats))
    first, extras = _canonical_cotangent(grad, output.dtype, output.shape)
    if wrt != floats:
        first = replace(first, wrt=wrt)
        extras.append(f"wrt={literal(wrt[0] if len(wrt) == 1 else wrt)}")
    text = f"grad({', '.join([text, *extras])})"
    if grad.second is None:
        return first, wrt, text
    if not operator.has_second_derivative:
        raise CaseError(f"{operator.name} has no second derivative; drop one grad()")
    if grad.second.wrt:
        raise CaseError("give wrt= to the inner grad(); the outer one takes the same tensors")
    second, extras = _canonical_cotangent(grad.second, tensors[wrt[0]].dtype, tensors[wrt[0]].shape)
    return replace(first, second=second), wrt, f"grad({', '.join([text, *extras])})"


def _canonical_cotangent(grad: Grad, dtype: str, shape: Shape | None) -> tuple[Grad, list[str]]:
    tensor = TensorSpec(dtype, shape or (), grad.layout, grad.fill, grad.strides)
    if shape is not None:
        tensor = canonical_tensor(tensor)
    modifiers = tensor.modifiers()
    return Grad(tensor.layout, tensor.fill, tensor.strides), [".".join(modifiers)] if modifiers else []
