"""Variances, norms and logsumexp: a function of a sum of positive terms.

Autograd builds each of their gradients from several kernels, so a half may be rounded after each step.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from opconform.cases.names import OUTPUT
from opconform.lazy import lazy
from opconform.numerics.bounds import exactly
from opconform.numerics.evaluation import Evaluation, Operands
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision, precision_for
from opconform.operators.reduction.along import Along
from opconform.operators.reduction.order_bounds import Extreme
from opconform.operators.reduction.slices import AlongReference, Slices, finite, storage, unbounded
from opconform.operators.reduction.sum_bounds import accumulator


class VarianceErrors(Slices):
    """First order in mean/std, so that two passes and Welford's update pass, and E[x^2] - E[x]^2 does not."""

    @lazy
    def mean(self) -> Tensor:
        return self.total(finite(self.x)) / self.count

    @lazy
    def size(self) -> Tensor:
        return self.total(finite(self.x).abs_()) / self.count

    @lazy
    def squares(self) -> Tensor:
        return self.total((finite(self.x) - self.mean).square_())

    @property
    def freedom(self) -> float:
        return max(self.count - self.run.args["correction"], 0)

    @property
    def deviation(self) -> Tensor:
        return (self.squares / self.count).sqrt()

    def mean_error(self, p: Precision) -> Tensor:
        """The roundings lean one way only where the values differ by less than the last place of their sum."""
        drift = p.unit * self.count / 2 * self.mean.abs()
        scatter = (p.unit * (4 + 2 * self.count**0.5) + 6 * p.lenient_unit) * self.size + self.count * p.tiny
        return scatter + drift.where(self.deviation < 4 * drift, 0)

    def output(self, p: Precision) -> Tensor:
        count, squares = self.count, self.squares
        running_mean = p.unit * (4 + count**0.5) * self.size * self.deviation
        error = p.sum_error(count + 4, squares, squares) + count * (self.mean_error(p).square() + running_mean)
        error += self.drift_after_outliers((finite(self.x) - self.mean).square_(), p)
        if self.freedom:
            error = (error / self.freedom + p.tiny).where(self.y.isfinite(), 0)
        else:  # it is infinite, or NaN if the squares come to exactly 0
            error = unbounded(torch.zeros_like(error), (squares <= error) & (count > 1))
        return p.unless_overflow(error, torch.maximum(squares, self.size * count))

    def gradient(self, p: Precision) -> Tensor:
        """Of (2 / freedom * g) * (x - mean)."""
        (tiny, top), centred = storage(p), (self.x - self.mean).abs_()
        factor = self.g.abs() * (2 / self.freedom if self.freedom else math.inf)
        moved = self.mean_error(p) * (1 + 4 * p.half_unit) + p.half_unit * self.mean.abs() + tiny
        error = factor * (moved + (3 * p.half_unit + 8 * p.unit) * (centred + moved)) + tiny * (1 + centred)
        error = p.unless_overflow(unbounded(error, (centred + moved > top) | (factor > top)), self.size * self.count)
        return error.where(self.dx.isfinite(), 0)

    def _spoilt(self, got: Tensor, p: Precision) -> Expected:
        """Whether a gradient is NaN or infinite depends on how the mean is taken, but it must be one of them."""
        return Expected(self.dx.where(self.dx.isfinite() | got.isfinite(), got.double()), self.gradient)

    def bounds(self) -> Bounds:
        bounds = super().bounds()
        return bounds | {name: replace(bounds[name], otherwise=self._spoilt) for name in self.run.wrt}


class Norm(Slices):
    """Of any finite order but 0."""

    @property
    def order(self) -> float:
        return self.run.args["ord"]

    def _power_error(self, base: Tensor, exponent: float) -> Tensor | float:
        """In units. A power may go through exp2 and log2, whose error grows with the exponent of the result."""
        is_plain = exponent in (1, 2) and self.order in (1, 2)
        return 2 if is_plain else 8 + 3 * finite(exponent * base.log()).abs_()

    def output(self, p: Precision) -> Tensor:
        p, order, sizes = accumulator(self.run, p), self.order, self.x.abs()
        terms = (sizes**order).where(sizes.isfinite() & (sizes > 0), 0)
        total = self.total(terms)
        slack = p.sum_error(self.count, total, total) + p.unit * self.total(terms * self._power_error(sizes, order))
        slack += self.drift_after_outliers(terms, p)
        ends = [each.clamp(min=0) ** (1 / order) for each in (total - slack, total + slack)]
        error = torch.maximum(*((each - self.y).abs() for each in ends))
        error = error + p.unit * self._power_error(total, 1 / order) * (self.y + error) + p.tiny
        # A NaN decides the result. So does an infinity under a positive order, and a zero under a negative one.
        decisive, idle = (math.inf, 0) if order > 0 else (0, math.inf)
        is_decided = (self.total(sizes.isnan() | (sizes == decisive)) > 0) | (self.total(sizes != idle) == 0)
        return p.unless_overflow(error, total).where(~is_decided, 0)

    def gradient(self, p: Precision) -> Tensor:
        """Of g * |x|^(order - 1) / y^(order - 1), in any order of those steps, from the rounded result."""
        (tiny, top), exponent, sizes, y, g = storage(p), self.order - 1, self.x.abs(), self.y, self.g.abs()
        result = precision_for(self.run.real["dtype"]) if self.run.real["dtype"] else p
        stored = (self.output(p) + storage(result)[0]) / y + result.half_unit + result.unit
        above, below = sizes**exponent, y**exponent
        shift = torch.expm1(abs(exponent) * -torch.log1p(-stored.clamp(max=1)))
        powers = p.unit * (self._power_error(sizes, exponent) + self._power_error(y, exponent) + 4)
        rounded = abs(exponent - torch.tensor(exponent, dtype=p.dtype).item())
        powers = powers + 2 * rounded * (finite(sizes.log()).abs_() + y.log().abs())
        if exponent < 1:  # the quotient |x| / y may be subnormal, and its power is not
            powers = powers + torch.expm1(exponent * torch.log1p(-(p.tiny * y / sizes).clamp(max=1))).abs()
        steps = 2 if self.order == 2 else 5
        relative = (1 + shift) * (1 + powers + steps * p.half_unit + tiny * (below + 1 / below)) - 1
        error = self.dx.abs() * relative + tiny * (1 + g + above + (1 + sizes) * g / below)
        largest = torch.maximum(above, torch.maximum(below, g.clamp(min=1) / below))
        if self.order == 2:  # x / y cannot overflow
            largest = torch.zeros_like(y)
        error = unbounded(error.where(y > 0, 0), (largest.where((y > 0) | (exponent < -1), 0) > top))
        return self.where_finite(unbounded(error, y > storage(result)[1]).where(sizes > 0, 0))

    def bounds(self) -> Bounds:
        bounds = super().bounds()
        if self.order == 1 and self.run.wrt:  # a sign times the incoming gradient
            bounds["input"].error = lambda p: self.where_finite(torch.zeros_like(self.x))
        return bounds


class NonZeros(Slices):
    """The norm of order 0. Its gradient is zero."""

    def output(self, p: Precision) -> Tensor:
        p = accumulator(self.run, p)
        return p.sum_error(self.count, self.y, self.y).where((self.y > 1 / p.unit) | bool(p.lenient_unit), 0)

    def bounds(self) -> Bounds:
        return exactly(self.run.results) | {OUTPUT: super().bounds()[OUTPUT]}


def norm_errors(operator: Along, run: Evaluation) -> Slices:
    order = run.args["ord"]
    return (Extreme if math.isinf(order) else Norm if order else NonZeros)(operator, run)


class LogSumExp(Slices):
    """torch has it as a chain of kernels: the maximum, a difference, exp, a sum, log, and the maximum again."""

    def output(self, p: Precision) -> Tensor:
        (tiny, top), step = storage(p), p.half_unit + 3 * p.unit
        below = self.x - finite(self.x.amax(self.dims, keepdim=True))
        terms = below.exp()
        total = self.total(terms)
        moved = self.total(finite((below * (1 - step)).exp_() - terms)) + self.count * tiny
        relative = (moved + p.sum_error(self.count, total, total)) / total + 2 * step + 4 * p.unit
        error = -torch.log1p(-relative.clamp(max=1)) + (step + 2 * p.unit) * total.log()
        error = error + p.unit * (8 + 4 * self.y.abs())  # a kernel may work in base 2 from the input to the result
        return unbounded(error, total * (1 + relative) > top).where(self.y.isfinite(), 0)

    def gradient(self, p: Precision) -> Tensor:
        """Of g * exp(x - y), from the rounded result. An input of -inf gets exactly 0."""
        step, below = p.half_unit + 3 * p.unit, self.x - self.y
        stored = self.output(p) + step * self.y.abs()
        most = (below * (1 - step) + stored * (1 + step)).exp_() * (1 + 2 * step + 4 * p.unit)
        tiny = p.half_tiny or p.smallest_normal  # a fast exp flushes what is subnormal
        error = self.g.abs() * (most - below.exp() + tiny) + storage(p)[0]
        return self.where_finite(error.where(self.x != -math.inf, 0))


class ConvertingReference(AlongReference):
    """For an operator that takes integers as floating point."""

    def widens(self, operands: Operands) -> bool:
        return True
