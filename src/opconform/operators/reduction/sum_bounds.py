"""Sums, means and running sums."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from opconform.cases.names import GRADIENT, OUTPUT, second_name
from opconform.lazy import lazy
from opconform.numerics.bounds import exactly, undecided
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Bound, Precision, precision_for, rounding_of
from opconform.operators.reduction.slices import AlongReference, Slices, finite

#: Float32 holds every whole number up to this.
WHOLE_LIMIT = 2.0**24


def accumulator(run: Evaluation, p: Precision) -> Precision:
    """`dtype=` decides between float64 and float32, whatever the input is."""
    dtype = run.real.get("dtype")
    return precision_for(dtype) if dtype is not None and torch.float64 in (dtype, p.dtype) else p


class Sum(Slices):
    @lazy
    def magnitude(self) -> Tensor:
        return self.total(finite(self.x.double()).abs_())

    def _error(self, p: Precision, count: Bound, terms: Tensor, magnitude: Tensor, exact: Tensor) -> Tensor:
        """A NaN or an infinity comes out the same in any order, and so do whole numbers that never need rounding."""
        error = p.sum_error(count, magnitude, finite(exact)).where(exact.isfinite(), 0)
        if not p.lenient_unit and not finite(terms.double()).frac().any():
            error = error.where(magnitude > WHOLE_LIMIT, 0)
        return p.unless_overflow(error, magnitude)

    def output(self, p: Precision) -> Tensor:
        return self._error(accumulator(self.run, p), self.count, self.x, self.magnitude, self.y)

    def turned(self, p: Precision) -> Tensor:
        """The error of the output where it is the second derivative by the incoming gradient."""
        return self.output(p)

    def typical(self, p: Precision) -> Tensor:
        exact = self.run.results[OUTPUT]
        return p.typical_error(self.count, self.magnitude.reshape(exact.shape), exact)

    def bounds(self) -> Bounds:
        """The gradient is a copy of the incoming one."""
        return exactly(self.run.results) | {OUTPUT: replace(super().bounds()[OUTPUT], typical=self.typical)}

    def in_results_dtype(self, error: Tensor, exact: Tensor) -> Tensor:
        """Autograd computes a gradient in the result's dtype, and then converts it to the input's."""
        dtype = self.run.real["dtype"]
        if dtype in (None, self.run.dtype):
            return error
        unit, tiny = rounding_of(dtype)
        error = error + unit * (finite(exact).abs() + error) + tiny
        return torch.where(finite(exact).abs() + error > torch.finfo(dtype).max, torch.inf, error)


class Mean(Sum):
    @lazy
    def magnitude(self) -> Tensor:
        return self.total(finite(self.x.double()).abs_()) / self.count

    def output(self, p: Precision) -> Tensor:
        """The sum may be divided at the end, or each term before it is added."""
        p, undivided = accumulator(self.run, p), self.magnitude * self.count
        error = p.sum_error(self.count, self.magnitude, finite(self.y)).where(self.y.isfinite(), 0)
        return p.unless_overflow(p.unless_half_overflow(error, undivided), undivided)

    def gradient(self, p: Precision) -> Tensor:
        """The count, its reciprocal and the product are each rounded."""
        p = accumulator(self.run, p) if p.dtype == torch.float64 else p
        error = (3 * p.unit + 2 * p.lenient_unit) * finite(self.dx).abs() + p.tiny + p.lenient_tiny
        return self.in_results_dtype(error, self.dx)

    def turned(self, p: Precision) -> Tensor:
        """Autograd converts each term to the result's dtype and divides it, before it adds them."""
        unit, tiny = rounding_of(self.run.real["dtype"] or self.run.dtype)
        return self.output(p) + 2 * (unit + p.unit) * self.magnitude + self.count * tiny

    def bounds(self) -> Bounds:
        return super().bounds() | {name: Expected(self.dx, self.gradient) for name in self.run.wrt}


class RunningSum(Sum):
    def _scanned(self, p: Precision, terms: Tensor, exact: Tensor) -> Tensor:
        dim = self.run.args["dim"]
        counts = torch.ones(
            [size if at in self.dims else 1 for at, size in enumerate(terms.shape)], dtype=torch.float64
        )
        return self._error(p, counts.cumsum(dim), terms, finite(terms.double()).abs_().cumsum(dim), exact)

    def output(self, p: Precision) -> Tensor:
        return self._scanned(accumulator(self.run, p), self.x, self.run.results[OUTPUT])

    def gradient(self, p: Precision) -> Tensor:
        """It is the running sum of the incoming gradient, from the other end."""
        p = accumulator(self.run, p) if p.dtype == torch.float64 else p
        terms = self.run.gradient.flip(self.dims)
        error = self._scanned(p, terms, self.dx.flip(self.dims))
        if self.run.real["dtype"] is not None:  # autograd converts each term to the input's dtype first
            error = error + finite(terms.to(self.run.dtype) - terms).abs_().cumsum(self.run.args["dim"])
        return self.in_results_dtype(error.flip(self.dims), self.dx)

    def turned(self, p: Precision) -> Tensor:
        """Autograd takes this running sum in the input's dtype, and then converts it."""
        unit, tiny = rounding_of(self.run.dtype) if self.run.real["dtype"] is not None else (0, 0)
        error = self._scanned(p if unit == 0 else precision_for(self.run.dtype), self.x, self.run.results[OUTPUT])
        return error + unit * (self.run.results[OUTPUT].abs() + error) + tiny

    def bounds(self) -> Bounds:
        """Neighbouring results share their errors, so there are no statistics."""
        return Slices.bounds(self)


class SumReference(AlongReference):
    def bounds(self, run: Evaluation) -> Bounds:
        x, dtype = run.args["input"], run.real["dtype"]
        if not run.results[OUTPUT].is_floating_point():
            if x.is_floating_point() and dtype != torch.bool and not _fits(x.trunc(), dtype):
                return undecided(
                    run.results, "what becomes of a number that the integer dtype cannot hold is undefined"
                )
            return exactly(run.results)
        bounds = super().bounds(run)
        if dtype is not None:  # torch's kernels differ in whether they round the input to a narrower dtype first

            def rounded_first(got: Tensor, p: Precision) -> Expected:
                args = {**run.args, "input": x.to(dtype).double()}
                return self.errors(replace(run, args=args, wrt=())).bounds()[OUTPUT]

            bounds[OUTPUT].otherwise = rounded_first
        return bounds

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """The derivative by the incoming gradient is the operator itself, on the direction."""
        turned = replace(run, args={**run.args, "input": directions["input"]}, wrt=())
        expected, errors = self.bounds(turned)[OUTPUT], cast(Sum, self.errors(turned))
        shape = expected.exact.shape
        second = replace(expected, error=lambda p: errors.turned(p).reshape(shape), typical=None)
        return exactly(exact) | {second_name(GRADIENT): second}


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    info = torch.iinfo(dtype)
    return bool(((values >= info.min) & (values < info.max + 1.0)).all())
