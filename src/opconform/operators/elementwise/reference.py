"""The reference of an elementwise operator: torch's function in float64, on operands that were promoted as in torch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT, second_name
from opconform.declaration.promotion import is_scalar
from opconform.numerics.compare import same_values
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import HALVES, Precision
from opconform.operators.elementwise.errors import ErrorRule, Errors, Promoted
from opconform.operators.elementwise.spec import Elementwise
from opconform.operators.invoke import invoke, torch_function
from opconform.operators.reference import Reference
from opconform.tensors.values import TORCH_DTYPES


class ElementwiseReference(Reference):
    operator: Elementwise
    is_linear = False
    judges_non_finite = True

    def __init__(self, operator: Elementwise, rule: ErrorRule) -> None:
        super().__init__(operator)
        self._rule = rule

    def rule(self, args: Arguments) -> ErrorRule:
        return self._rule

    def check(self, operands: Operands) -> None:
        """What torch refuses goes by dtypes and numbers, so one element of each tensor shows it."""
        if not isinstance(operands.args, Promoted):
            ones = operands.mapped(lambda each: torch.ones((1,) * each.dim(), dtype=each.dtype))
            self.compute(ones.args)

    def settled(self, args: Arguments) -> Arguments:
        if isinstance(args, Promoted):
            return args
        common = TORCH_DTYPES[self.operator.common_dtype(args)]
        if not common.is_floating_point:
            return args
        return Promoted(
            {name: _cast(args[name], dtypes[0]) for name, dtypes in self._casts(args, common)}, args, common
        )

    def _casts(
        self, args: Arguments, common: torch.dtype, *, leniently: bool = False
    ) -> Iterator[tuple[str, tuple[torch.dtype, ...]]]:
        """For each argument, the dtypes that it may be rounded to on its way in, the likeliest first."""
        for name, value in args.items():
            if isinstance(value, Tensor) or is_scalar(value):
                if common not in HALVES or getattr(value, "dtype", None) == common:
                    yield name, (common,)
                elif is_scalar(value) and name in self.rule(args).kept_wide:
                    yield name, (torch.float32, common) if leniently else (torch.float32,)
                else:
                    yield name, (common, torch.float32)

    def _other_readings(self, args: Promoted, leniently: bool) -> list[Promoted]:
        """The operands as other correct kernels round them, or do not."""
        casts = dict(self._casts(args.given, args.common, leniently=leniently))
        choices = list(itertools.product(*casts.values()))[1:]
        if len(casts) > 1 and args.common != torch.float64:
            choices.append((torch.float64,) * len(casts))
        readings = ({name: _cast(args.given[name], dtype) for name, dtype in zip(casts, each)} for each in choices)
        return [Promoted(each, args.given, args.common) for each in readings]

    def results(self, args: Arguments) -> Tensors:
        """In place, the result is that of the plain operator, cast to the dtype of the input."""
        original = self.operator.original
        if original is None:
            return {OUTPUT: self.compute(args)}
        return {OUTPUT: self._invoke(original, args).to(args["input"].dtype)}

    def compute(self, args: Arguments) -> Any:
        return self._invoke(self.operator, args)

    def _invoke(self, operator: Any, args: Arguments) -> Tensor:
        return invoke(torch_function(operator, args), operator, args)

    def expect(self, operands: Operands) -> Bounds:
        self.check(operands)
        args = self.settled(operands.args)
        if not isinstance(args, Promoted):
            return super().expect(operands)
        bounds, rule, plain = super().expect(replace(operands, args=args)), self.rule(args), super().expect
        if rule.formula is None and rule.also_right is None:
            return bounds

        @cache
        def readings(leniently: bool) -> list[tuple[Promoted, Bounds]]:
            others = self._other_readings(args, leniently)
            return [(args, bounds), *((each, plain(replace(operands, args=each))) for each in others)]

        def nearest(name: str, got: Tensor, precision: Precision) -> Expected:
            answers = []
            for reading, expected in readings(bool(precision.lenient_unit)):
                answer = expected[name]
                if name == OUTPUT and rule.also_right is not None:
                    is_right = rule.also_right(got, reading.forward(precision), *reading.operands().values())
                    answer = replace(answer, exact=torch.where(is_right, got.double(), answer.exact))
                answers.append(answer)
            return _nearest(got, answers, precision)

        return {name: replace(each, otherwise=partial(nearest, name)) for name, each in bounds.items()}

    def bounds(self, run: Evaluation) -> Bounds:
        return self._bounds(run, {}, run.results)

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        return self._bounds(run, directions, exact)

    def _bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        rule = self.rule(run.real)
        if not isinstance(run.real, Promoted) or rule.formula is None:
            return {name: Expected(each) for name, each in exact.items()}
        errors = Errors(rule, run, run.real, directions)
        bounds = {name: Expected(each, partial(errors.of_derivative, name, each)) for name, each in exact.items()}
        if OUTPUT in exact:
            bounds[OUTPUT] = Expected(exact[OUTPUT], None if rule.is_exact else errors.of_output)
        elif rule.is_exact:  # its gradients are constant in its operands
            bounds |= {name: Expected(exact[name]) for name in map(second_name, run.wrt)}
        return bounds


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype)
    return torch.tensor(float(value), dtype=torch.float64).to(dtype).item()


def _nearest(got: Tensor, answers: list[Expected], precision: Precision) -> Expected:
    """For each element the first answer that admits it, or else the first of all."""
    exact, error = answers[0].exact, _error(answers[0], precision)
    for answer in reversed(answers):
        bound = _error(answer, precision)
        low, high = ((answer.exact + side * bound).to(got.dtype) for side in (-1, 1))
        admits = ((low <= got) & (got <= high)) | same_values(got, low) | bound.isinf()
        exact, error = torch.where(admits, answer.exact, exact), torch.where(admits, bound, error)
    return Expected(exact, lambda _: error) if error.any() else Expected(exact)


def _error(answer: Expected, precision: Precision) -> Tensor:
    error = answer.error(precision) if answer.error else 0.0
    return torch.as_tensor(error, dtype=torch.float64).nan_to_num(math.inf, math.inf)
