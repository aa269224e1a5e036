"""Adds a user's operator to the language, the references and the torch devices."""

from __future__ import annotations

import copy
import keyword
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Shape
from opconform.cases.vocabulary import DTYPE_SPELLINGS, FILLS, LAYOUTS, NPU_FORMATS
from opconform.custom.activation import ACTIVATIONS, Activated
from opconform.custom.bounds import BoundKind, SumOfTerms
from opconform.custom.files import HOMES
from opconform.custom.signature import FAMILY, UserSpec, call_with
from opconform.errors import UsageError, suggest
from opconform.ops.base import OUTPUT, Evaluation, Expectations, Op, Operands
from opconform.ops.blocks import Block
from opconform.ops.conv import Conv
from opconform.ops.invoke import TORCH_FUNCTIONS, Kernel, torch_function
from opconform.ops.registry import OPS
from opconform.specs import SPECS
from opconform.specs.base import Spec

_WORDS = {"grad", "rejects", "repeat", "range", "strides", "nan", "inf"}
_WORDS.update(DTYPE_SPELLINGS, FILLS, LAYOUTS, NPU_FORMATS)


class UserOp(Op):
    """Judged whole, since nothing is known of how it can be cut."""

    def __init__(
        self, spec: Spec, reference: Callable[[Arguments], Any], bounds: Callable[[Evaluation], Expectations]
    ) -> None:
        super().__init__(spec)
        self._reference, self._bounds = reference, bounds

    def reference(self, args: Arguments) -> Any:
        output = self._reference(args)
        if not isinstance(output, Tensor):
            raise UsageError(f"the reference of {self.spec.name} returned {type(output).__name__}, not a tensor")
        return output

    def bounds(self, run: Evaluation) -> Expectations:
        return self._bounds(run)

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        yield Block()

    def expect(self, operands: Operands) -> Expectations:
        self.check(operands)
        args = {**operands.args, **{name: _widened(tensor) for name, tensor in operands.tensors.items()}}
        gradient = None if operands.gradient is None else _widened(operands.gradient)
        run = Evaluation(self, args, gradient, operands.wrt, operands.input.dtype, operands.spread)
        output = run.results[OUTPUT]
        if output.dtype != (wanted := _widened(operands.input.new_empty(0)).dtype):
            raise UsageError(
                f"the reference returned {output.dtype} for {wanted}; it must keep its first tensor's dtype"
            )
        if tuple(output.shape) != self.spec.output_shape(args):
            raise UsageError(f"the output's shape, {list(output.shape)}, was not foreseen; register an output_shape=")
        if not run.dtype.is_floating_point or not output.numel() or not operands.input.numel():
            return self.empty(run)
        return self.bounds(run)


def _widened(tensor: Tensor) -> Tensor:
    """Integer tensors may be indices, and stay as they are."""
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def register_operator(
    name: str,
    reference: Kernel | str,
    bound: BoundKind | None = None,
    *,
    activation: str | None = None,
    output_shape: Callable[..., Sequence[int]] | None = None,
) -> None:
    """Make `name` an operator of case lines. Registering a name again replaces it.

    `reference` gives the parameters and the right answer. It gets float64 CPU tensors, returns one tensor, and is
    differentiated by autograd. It may instead be the name of a built-in convolution, whose bound then applies.
    `activation` ("relu" or "relu6") follows the reference. `output_shape` is for a reference that cannot run on
    blank tensors, and takes any of the operator's parameters.
    """
    _check_name(name)
    if activation is not None and activation not in ACTIVATIONS:
        raise UsageError(f"{name}: unknown activation {activation!r}; {suggest(str(activation), ACTIVATIONS)}")
    op: Op
    if isinstance(reference, str):
        inner, function = _built_in(name, reference, bound, activation), torch_function(reference)
        spec = copy.copy(inner.spec)
        spec.name, spec.family = name, FAMILY
        spec.pieces = lambda call: 1  # type: ignore[method-assign]
        op, magnitudes = inner, _magnitudes
    else:
        if not isinstance(bound, BoundKind):
            raise UsageError(f"{name} needs a bound: opconform.Exact(), SumOfTerms(terms) or Ulps(n); not {bound!r}")
        if activation and not isinstance(bound, SumOfTerms):
            raise UsageError(f"{name}: an activation goes with SumOfTerms; otherwise write it into the reference")
        spec, function = UserSpec(name, reference, output_shape), reference
        op = inner = UserOp(spec, partial(call_with, reference), bound.expectations)
        magnitudes = getattr(bound, "magnitudes", _magnitudes)
    if activation:
        fused = Activated(inner, activation, magnitudes)
        op, function = UserOp(spec, fused.reference, fused.expectations), _followed_by(function, fused.function)
    op.uses_matmul = bound is None or bound.uses_matmul
    SPECS[name], OPS[name], TORCH_FUNCTIONS[name], HOMES[name] = spec, op, function, None


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not name.isascii() or not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"an operator's name must be an ASCII Python identifier, not {name!r}")
    if name.lower() in _WORDS or (name in SPECS and name not in HOMES):
        raise UsageError(f"{name!r} already has a meaning in case lines; choose another name")


def _built_in(name: str, reference: str, bound: BoundKind | None, activation: str | None) -> Op:
    convolutions = [each for each, op in OPS.items() if isinstance(op, Conv) and each.startswith("conv")]
    if reference not in convolutions:
        raise UsageError(f"{name}: {reference!r} is no built-in convolution; {suggest(reference, convolutions)}")
    if bound is not None or activation is None:
        raise UsageError(f"{name}: with {reference} as the reference, give an activation and no bound")
    return OPS[reference]


def _magnitudes(run: Evaluation, gradient: Tensor) -> dict[str, Tensor]:
    return replace(run, gradient=gradient).magnitudes


def _followed_by(function: Kernel, activation: Callable[[Tensor], Tensor]) -> Kernel:
    return wraps(function)(lambda *args, **kwargs: activation(function(*args, **kwargs)))
