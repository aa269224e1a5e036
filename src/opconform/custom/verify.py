"""Holds a declaration against what its reference really does, on a few small calls."""

from __future__ import annotations

import inspect
import random
from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from opconform.cases.model import Call, Grad, literal
from opconform.cases.names import OUT, result_label
from opconform.custom.undeclared import spelled_default
from opconform.declaration.calls import replace_call
from opconform.declaration.operator import Operator
from opconform.declaration.params import REQUIRED
from opconform.engine.referee import host_tensors, operands_of
from opconform.errors import CaseError, UsageError, describe_error
from opconform.numerics.evaluation import Operands, Tensors
from opconform.numerics.precision import precision_for
from opconform.operators.blocks import BLOCK, block_operands, declared_blocks
from opconform.operators.covering import cover
from opconform.operators.invoke import Kernel
from opconform.operators.reference import Reference, widened_dtypes
from opconform.operators.space import Pick
from opconform.suites.generate import spaces_of
from opconform.tensors.raw import same_bits
from opconform.tensors.values import TORCH_DTYPES

#: Each axis gets another one.
_SIZES = (5, 4, 7, 6, 9, 8)
_BEYOND_FLOAT32 = 1 + 2**-40


def verify_signature(operator: Operator, function: Kernel) -> None:
    """A compiled function shows none, and then only `verify_results` tells."""
    try:
        own = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in own.values()):
        return
    for name, each in own.items():
        if name not in operator.params and each.default is each.empty:
            raise UsageError(f"{operator.name}: parameter {name}: the reference needs it, but it is not declared")
    for name, param in operator.params.items():
        if name not in own:
            known = ", ".join(each for each in own if each != OUT)
            raise UsageError(f"{operator.name}: parameter {name}: the reference has no such parameter, only {known}")
        has_defaults = param.default is not REQUIRED and own[name].default is not own[name].empty
        if has_defaults and (default := spelled_default(own[name].default)) != param.default:
            problem = f"its default is {literal(param.default)}, but the reference's is {literal(default)}"
            raise UsageError(f"{operator.name}: parameter {name}: {problem}")


def verify_results(reference: Reference) -> None:
    """Raises `UsageError`."""
    calls = list(sample_calls(reference.operator))
    if not calls:
        raise UsageError(f"{reference.operator.name}: no call fits the declared axes")
    with torch.no_grad():
        for call in calls:
            if problem := _problem(reference, call):
                raise UsageError(f"{call.op}: {problem}, in {call}")
    _try_bound(reference, calls[0])


def _try_bound(reference: Reference, call: Call) -> None:
    """Most passes never build it, so a mistake in it would otherwise show late."""
    with suppress(CaseError):
        call = replace_call(call, grad=Grad())
    try:
        for expected in reference.expect(operands_of(call, host_tensors(call, 0, 0))).values():
            if expected.error is not None and expected.exact.is_floating_point():
                expected.error(precision_for(torch.float32))
    except Exception as error:
        cause = str(error).removeprefix(f"{call.op}: ") if isinstance(error, UsageError) else describe_error(error, 300)
        raise UsageError(f"{call.op}: its bound cannot be built for {call}: {cause}") from None


def sample_calls(operator: Operator) -> Iterator[Call]:
    """Forward calls that between them have each choice of each option."""
    rng = random.Random(0)
    for space in spaces_of(operator):
        plain: Pick = {"data": "signed", "pass": "forward", "layouts": "contiguous", "dtype": space.dtypes[0]}
        plain |= dict(zip(space.extents, _SIZES * len(space.extents)))
        ordinary = {name: choices[0] for name, choices in space.options.items()}
        for pick in (ordinary, *(cover(space.options, 1, rng) if space.options else ())):
            if (call := space.call({**plain, **pick, "salt": rng.getrandbits(30)})).output_shape is not None:
                yield call


def _problem(reference: Reference, call: Call) -> str | None:
    operator, real = reference.operator, operands_of(call, host_tensors(call, 0, 0))
    wide = real.mapped(lambda each: each.double() * _BEYOND_FLOAT32 if each.is_floating_point() else each.clone())
    before = wide.mapped(Tensor.clone)
    try:
        returned = reference.compute(widened_dtypes(before.mapped(Tensor.clone).args))
        results = reference.results(widened_dtypes(wide.args))
    except Exception as error:
        tensors = ", ".join(f'{name} "{param.axes}"' for name, param in operator.tensor_params.items())
        return f"the reference raises {describe_error(error, 300)}; check the axes of {tensors}"
    count = len(returned) if isinstance(returned, (tuple, list)) else 1
    if count != (declared := sum(each.returned for each in call.results.values())):
        return f"results: {declared} are declared, but the reference returns {count}"
    for name, tensor in wide.tensors.items():
        if not same_bits(tensor, before.tensors[name]):
            return f"parameter {name}: the reference writes it, but no result says that it updates it"
    for name, spec in call.results.items():
        part, got, wanted = f"result {result_label(name)}", results[name], TORCH_DTYPES[spec.dtype]
        if tuple(got.shape) != spec.shape:
            axes = operator.results[name].axes
            return f'{part}: its axes "{axes}" give {list(spec.shape or ())}, but the reference gives {list(got.shape)}'
        if got.dtype != wanted and not (got.dtype == torch.float64 and wanted.is_floating_point):
            return f"{part}: it is declared as {spec.dtype}, but the reference gives {got.dtype}"
        if wanted.is_floating_point and _is_float32(got):
            return f"{part}: the reference computes it in float32; it must stay in float64, so drop any .float()"
    return _dependent_axis(reference, wide, results)


def _is_float32(values: Tensor) -> bool:
    """Whether it has no more digits than that. A few different values may be constants, or chance."""
    inexact = values[values.float().half() != values.float()]
    return len(inexact.unique()) > 8 and bool((inexact.float() == inexact).all())


def _dependent_axis(reference: Reference, operands: Operands, whole: Tensors) -> str | None:
    """Cuts the call as finely as its independent axes allow, and tries the last piece."""
    *_, block = declared_blocks(reference.operator, operands, BLOCK**2)
    try:
        results = reference.results(widened_dtypes(block_operands(operands, block).args))
    except Exception:  # torch refuses some very small calls
        return None
    for name, piece in results.items():
        part = whole[name][block.results.get(name, ())].double()
        if piece.shape != part.shape or not torch.allclose(piece.double(), part, equal_nan=True):
            axes = reference.operator.results[name].axes
            return (
                f'result {result_label(name)}: an axis of "{axes}" is declared Independent, but is not; is it Reduced?'
            )
    return None
