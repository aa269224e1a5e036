"""What the family's references share: a call seen as slices, each of which gives its own part of the results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from opconform.cases.names import OUTPUT
from opconform.numerics.evaluation import Evaluation, Operands
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.reduction.along import Along
from opconform.operators.reference import Reference

#: A term is an outlier at this many times the mean.
OUTLIER = 16


class Slices:
    """The errors of one call. Its tensors keep every dimension, so that they broadcast against the input."""

    def __init__(self, operator: Along, run: Evaluation) -> None:
        self.run, self.x = run, run.args["input"]
        self.dims, self.count = operator.dims(run.args) or (), operator.length(run.args)
        self.kept = [1 if position in self.dims else size for position, size in enumerate(self.x.shape)]

    @property
    def y(self) -> Tensor:
        return self.run.results[OUTPUT].reshape(self.kept)

    @property
    def g(self) -> Tensor:
        return self.run.gradient.reshape(self.kept)

    @property
    def dx(self) -> Tensor:
        return self.run.results["input"]

    def total(self, terms: Tensor) -> Tensor:
        return terms.sum(self.dims, keepdim=True)

    def drift_after_outliers(self, terms: Tensor, p: Precision) -> Tensor:
        """More error for a sum of positive terms, beside `sum_error`, whose running sum is half the total on average.

        Outliers that come early keep it near the total, and repeated small terms then all round one way.
        """
        outliers = terms.where(terms * self.count > OUTLIER * self.total(terms), 0)
        return p.unit * self.count / 2 * self.total(outliers)

    def output(self, p: Precision) -> Tensor:
        raise NotImplementedError

    def gradient(self, p: Precision) -> Tensor:
        raise NotImplementedError

    def bounds(self) -> Bounds:
        results = self.run.results
        bounds = {OUTPUT: Expected(results[OUTPUT], lambda p: self.output(p).reshape(results[OUTPUT].shape))}
        return bounds | {name: Expected(results[name], self.gradient) for name in self.run.wrt}

    def where_finite(self, error: Tensor) -> Tensor:
        """For a gradient. Which of NaN, infinity and zero a slice that is not finite gets depends on the formula."""
        return unbounded(error, ~(self.y.isfinite() & self.g.isfinite()))


class AlongReference(Reference):
    operator: Along
    is_linear = False
    judges_non_finite = True

    def __init__(self, operator: Along, errors: Callable[[Along, Evaluation], Slices]) -> None:
        super().__init__(operator)
        self.errors = partial(errors, operator)

    def bounds(self, run: Evaluation) -> Bounds:
        return self.errors(run).bounds()

    def check(self, operands: Operands) -> None:
        """Whether `dtype=` goes with the input's dtype does not depend on the sizes."""
        if operands.args.get("dtype") is not None:
            x = operands.input
            self.results({**operands.args, "input": x.new_zeros([min(size, 1) for size in x.shape])})


def unbounded(error: Tensor, where: Tensor) -> Tensor:
    return torch.where(where, torch.inf, error)


def finite(values: Tensor) -> Tensor:
    """With zeros for NaN and infinity."""
    return values.nan_to_num(0, 0, 0)


def storage(p: Precision) -> tuple[float, float]:
    """The smallest and the largest positive number that one kernel can hand to the next."""
    return p.half_tiny or p.tiny, torch.finfo(p.dtype).max
