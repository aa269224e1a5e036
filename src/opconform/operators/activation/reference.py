"""What the references of all activations share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.declaration.operator import INPLACE
from opconform.numerics.allowances import HALF_ACCUMULATE
from opconform.numerics.estimate import ULPS, Estimate
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds, ErrorBound, Expected
from opconform.numerics.precision import HALVES, Bound, Precision, precision_for
from opconform.numerics.steps import Steps
from opconform.operators.reference import Reference

#: Pairs of a mask and a value that is right there too.
Answers = Iterable[tuple[Tensor, Bound]]
#: In unit roundoffs, of which an ulp is up to two.
DIVISION = 2 * ULPS["reciprocal"]


def units(p: Precision, count: Any, in_half: Any) -> Any:
    """`count` unit roundoffs, and `in_half` roundings to a half dtype where intermediate values may be kept in one."""
    return count * p.unit + in_half * p.lenient_unit if p.lenient_unit else count * p.unit


def exp_error(p: Precision, size: Tensor) -> Tensor:
    """The relative error of an exponential whose argument has this size and was rounded. It may go through `exp2`."""
    return size * units(p, 3.4, 1) + units(p, 2 * ULPS["exp"], 1)


def largest_number(p: Precision) -> float:
    """That an intermediate value can hold."""
    return torch.finfo(p.half).max if p.half and p.lenient_unit else p.largest


def within(exact: Tensor, error: Callable[[Precision], Tensor], answers: Callable[[Precision], Answers]) -> Expected:
    """NaN and infinity must match, unless `answers` names something else that is right for that element."""

    def bound(p: Precision, centre: Tensor = exact) -> Tensor:
        found = error(p) + 4 * (p.tiny + p.lenient_tiny)
        return found if (centre.sum() + found.sum()).isfinite() else _on_finite(found, centre)

    def nearest(got: Tensor, p: Precision) -> Expected:
        values, centre = got.double(), exact
        for mask, value in answers(p):
            other = torch.as_tensor(value, dtype=torch.float64)
            is_same = (values == other) | (values.isnan() & other.isnan())
            is_nearer = (values - other).abs() < (values - centre).abs().nan_to_num(torch.inf, torch.inf)
            centre = torch.where(mask & (is_same | is_nearer), other, centre)
        return Expected(centre, lambda p: bound(p, centre))

    return Expected(exact, bound, otherwise=nearest)


def _on_finite(error: Tensor, centre: Tensor) -> Tensor:
    """An error that is NaN comes from an infinite input, whose result is a limit and exact."""
    return error.nan_to_num(0, torch.inf).where(centre.isfinite(), 0)


def not_finite(mask: Tensor) -> Answers:
    return [(mask, torch.nan), (mask, torch.inf), (mask, -torch.inf)]


class Activation(Reference):
    is_linear = False
    judges_non_finite = True

    def compute(self, args: Arguments) -> Any:
        """The library's kernels give `relu` the arguments of `relu_`."""
        return super().compute({INPLACE: False, **args})

    def check(self, operands: Operands) -> None:
        """One element shows whether the CPU takes the dtype, and whether the numbers fit it."""
        sample = operands.input.new_zeros([min(size, 1) for size in operands.input.shape])
        self.compute({**operands.args, "input": sample})

    def steps(self, input: Estimate, args: Arguments) -> Estimate:
        """The function in steps that an `Estimate` follows, for second derivatives."""
        raise NotImplementedError

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """torch builds these from many kernels on every device, and each rounds to the result's dtype."""
        dtype = run.real["input"].dtype
        bounds = Steps(lambda input: self.steps(input, run.args)).second_bounds(run, directions, exact)

        def in_steps(error: ErrorBound) -> ErrorBound:
            if dtype in HALVES:
                return lambda _: error(replace(precision_for(dtype, frozenset({HALF_ACCUMULATE})), half_overflows=True))
            return lambda p: error(precision_for(dtype) if p.dtype == torch.float64 else p)

        return {name: replace(each, error=each.error and in_steps(each.error)) for name, each in bounds.items()}
