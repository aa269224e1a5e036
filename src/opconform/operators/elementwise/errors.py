"""Follows an operator's formula to the error of its output and of its derivatives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import GRADIENT, OUTPUT, differentiated_by, is_second, second_name
from opconform.declaration.promotion import is_scalar
from opconform.numerics.estimate import Estimate, derivatives
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.precision import HALVES, Precision, precision_for, rounding_of
from opconform.operators.elementwise.answers import AlsoRight

#: Autograd arranges second derivatives in other steps than the formula's derivative has.
SECOND_SLACK = 4


@dataclass(frozen=True)
class ErrorRule:
    """What is right for one operator in floating point. Without a `formula`, results and gradients are exact."""

    #: Takes an `Estimate` of each operand, and of `alpha` or `value`.
    formula: Callable[..., Estimate] | None = None
    #: Whether the output is a copy of an operand, perhaps negated.
    is_exact: bool = False
    #: Whether the formula has several steps, so that an overflow in one can turn an infinity into NaN.
    has_steps: bool = False
    #: The Python numbers that torch keeps in float32 beside a half on every device. Others may be rounded to the half.
    kept_wide: tuple[str, ...] = ()
    #: Whether autograd computes parts of a gradient in an operand's own dtype, before any promotion.
    uses_own_dtypes: bool = False
    also_right: AlsoRight | None = None
    #: Takes the float64 operands, and marks the elements at which the gradients have no one right value.
    is_unsure: Callable[..., Tensor] | None = None
    #: An operand whose slope is a difference, and the two operands in it. A kernel may add up each of them apart.
    difference: tuple[str, str, str] | None = None


class Promoted(dict[str, Any]):
    """The `given` arguments, with operands that were `rounded` on their way into a kernel for the `common` dtype."""

    def __init__(self, rounded: Arguments, given: Arguments, common: torch.dtype) -> None:
        super().__init__({**given, **rounded})
        self.given, self.common = given, common

    def operands(self) -> Tensors:
        """In float64, and each number as a 0-d tensor."""
        return {name: _wide(each) for name, each in self.items() if isinstance(each, Tensor) or is_scalar(each)}

    def forward(self, allowed: Precision) -> Precision:
        """The precision of the forward kernel. `allowed` is that of a result, which may have another dtype."""
        return replace(
            precision_for(self.common),
            lenient_unit=allowed.lenient_unit,
            lenient_tiny=allowed.lenient_tiny,
            half_overflows=allowed.half_overflows and self.common in HALVES,
            blocks=allowed.blocks,
        )


def _wide(value: Any) -> Tensor:
    return torch.as_tensor(value if isinstance(value, Tensor) else float(value), dtype=torch.float64)


class Errors:
    def __init__(self, rule: ErrorRule, run: Evaluation, args: Promoted, directions: Tensors) -> None:
        self._rule, self._run, self._args, self._directions = rule, run, args, directions
        self._values = {name: _wide(each) for name, each in run.args.items() if not isinstance(each, str | None)}
        self._terms: dict[Precision, dict[str, Estimate]] = {}

    def _apply(self, operands: dict[str, Estimate]) -> Estimate:
        assert self._rule.formula is not None
        return self._rule.formula(*(operands.get(name) for name in self._run.args))

    def of_output(self, allowed: Precision) -> Tensor:
        """A result that overflows must be infinite, so only a formula's inner steps can excuse one."""
        precision = replace(self._args.forward(allowed), largest=math.inf)
        result = self._apply({name: Estimate.exact(each, precision) for name, each in self._values.items()})
        return self._judged(result, precision_for(self._args.common).largest if self._rule.has_steps else math.inf)

    def _judged(self, estimate: Estimate, top: float) -> Tensor:
        """NaN and infinity are exact, except beside an operand so far from 1 that a step may leave the range first."""
        if estimate.value.sum().isfinite():
            return estimate.error
        sizes, limit = [each.abs() for each in self._values.values()], top**0.25
        extremes = (((each > limit) & (each < math.inf)) | ((each < 1 / limit) & (each > 0)) for each in sizes)
        excused = torch.where(reduce(torch.logical_or, extremes), math.inf, 0)
        return torch.where(estimate.value.isfinite(), estimate.error, excused)

    def _stored(self) -> list[torch.dtype]:
        """The dtypes in which the kernels of the backward pass hand each other their results."""
        args = self._args
        names = [name for name in args.given if self._rule.uses_own_dtypes]
        names += ["input"] if self._run.operator.original else []
        tensors = [args.given[name] for name in names if isinstance(args.given[name], Tensor)]
        return [args.common, *(each.dtype if each.is_floating_point() else torch.float32 for each in tensors)]

    def _backward(self, allowed: Precision) -> Precision:
        """Autograd builds a gradient from several kernels, so each step may be rounded to a half."""
        stored = self._stored()
        narrowest = min(stored, key=lambda dtype: torch.finfo(dtype).max)
        halves = [rounding_of(each) for each in stored if each in HALVES]
        unit, tiny = map(max, zip((allowed.lenient_unit, allowed.lenient_tiny), *halves, (0.0, 0.0)))
        return replace(precision_for(narrowest), lenient_unit=unit, lenient_tiny=tiny, half_overflows=bool(halves))

    def _each_term(self, precision: Precision) -> dict[str, Estimate]:
        """What each element of the output adds to each derivative."""
        run, shape = self._run, self._run.results[OUTPUT].shape
        operands = {}
        for name, value in self._values.items():
            operands[name] = Estimate.exact(value.expand(shape) if name in run.wrt else value, precision)
            operands[name].is_tracked = name in run.wrt
            if self._args.given[name] is not self._args[name]:  # the backward pass may round it in another way
                given = _wide(self._args.given[name])
                rounded = given.to(self._args.common).double()
                operands[name].error = operands[name].error + (given - rounded).abs().nan_to_num(0, math.inf)
        leaves = {name: operands[name] for name in run.wrt}
        incoming = Estimate.exact(run.gradient, precision, tracked=bool(self._directions))
        terms = derivatives([(self._apply(operands), incoming)], leaves)
        if not self._directions:
            return terms
        seeds = [
            (terms[name], Estimate.exact(each.expand(shape), precision)) for name, each in self._directions.items()
        ]
        return {second_name(name): each for name, each in derivatives(seeds, {**leaves, GRADIENT: incoming}).items()}

    def of_derivative(self, name: str, exact: Tensor, allowed: Precision) -> Tensor:
        steps = self._backward(allowed)
        if steps not in self._terms:
            self._terms[steps] = self._each_term(steps)
        term, top = self._terms[steps][name], torch.finfo(steps.dtype).max
        error = self._judged(term, top) * (SECOND_SLACK if is_second(name) else 1)
        if self._rule.is_unsure is not None:
            error = error.masked_fill(self._rule.is_unsure(*self._values.values()), math.inf)
        count = term.value.numel() // exact.numel()
        if count * allowed.blocks == 1:
            return error.reshape(exact.shape)
        # The gradient of a tensor that was broadcast is one more kernel's sum of the terms.
        total = replace(self._args.forward(allowed), unit=steps.unit, tiny=steps.tiny)
        size, finite = term.value.nan_to_num(0, 0, 0).abs().sum_to_size(exact.shape), exact.nan_to_num(0, 0, 0)
        if self._rule.difference and name == self._rule.difference[0]:
            apart = self._run.gradient.abs() * sum(self._values[each].abs() for each in self._rule.difference[1:])
            size = apart.nan_to_num(0, 0, 0).sum_to_size(exact.shape)
        error = total.unless_overflow(error.sum_to_size(exact.shape) + total.sum_error(count, size, finite), size)
        if (is_nan := exact.isnan()).any():  # an infinite factor that the terms share may be applied after the sum
            error = error.masked_fill(is_nan & (term.value.isinf().sum_to_size(exact.shape) > 0), math.inf)
        tensor = self._args.given.get(differentiated_by(name))
        if tensor is not None and set(self._stored()) != {tensor.dtype}:  # the sum is rounded, and then cast
            error = error + (steps.unit + steps.lenient_unit) * (finite.abs() + error) + steps.lenient_tiny
            error = error.masked_fill(finite.abs() + error > top, math.inf)
        return error
