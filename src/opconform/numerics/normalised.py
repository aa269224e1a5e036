"""The bound of an operator that subtracts a mean, divides by a standard deviation, and then scales and shifts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.cases.names import OUTPUT
from opconform.declaration.axes import Independent
from opconform.errors import UsageError
from opconform.lazy import lazy
from opconform.numerics.estimate import Estimate
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.kinds import BoundKind
from opconform.numerics.precision import Bound, Precision
from opconform.numerics.steps import Steps

#: Of a large group, the quick bound reads an eighth, and at least this many positions. More would raise it.
QUICK_POSITIONS = 4096
#: Kernels write the second derivatives in many ways, most of them longer than the formula's own.
SECOND_ORDER_SLACK = 4
_BATCH, _GROUP, _CHANNEL, _POSITION = range(4)


@dataclass(frozen=True)
class Normalised(BoundKind):
    """The statistics are taken over those axes of `input` that are not independent. The first fields name parameters.

    Group norm, layer norm and batch norm differ only in their declared axes.
    """

    input: str = "input"
    scale: str = "weight"
    shift: str = "bias"
    eps: str = "eps"
    #: False where no mean is subtracted, so that the mean square takes the place of the variance.
    centred: bool = True
    #: Axes along which each position has statistics of its own, though they are not independent.
    apart: tuple[str, ...] = ()
    judges_non_finite = False

    def groups(self, run: Evaluation) -> Groups:
        return Groups(self, run)

    def bounds(self, run: Evaluation) -> Bounds:
        groups = self.groups(run)
        errors = groups.errors()
        bounds = {
            name: Expected(exact, partial(groups.shaped, errors[name], name)) for name, exact in run.results.items()
        }
        bounds[OUTPUT].quick = groups.quick if groups.has_quick_bound else None
        return bounds

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        groups = self.groups(run)
        grouping, per_channel = groups.grouping, (*groups.x.shape[1:3], 1)

        def formula(**args: Any) -> Estimate:
            y = groups.estimate(args[self.input].moved(grouping.grouped))
            if args.get(self.scale) is not None:
                y = y * args[self.scale].view(per_channel)
            if args.get(self.shift) is not None:
                y = y + args[self.shift].view(per_channel)
            return y.moved(grouping.ungrouped)

        return Steps(formula, SECOND_ORDER_SLACK).second_bounds(run, directions, exact)

    def grouping(self, run: Evaluation) -> Grouping:
        operator = run.operator
        binding = operator.binder.bind(run.args)
        if binding is None:
            raise UsageError(f"{operator.name}: Normalised needs a declaration of the operator's axes")
        patterns = (operator.patterns.get(name, ()) for name in (self.scale, self.shift))
        varying = {axis for terms in patterns for term in terms for axis in term.factors}

        def place(axis: str) -> int:
            is_apart = axis in self.apart or isinstance(operator.axes[axis], Independent)
            return (_GROUP if is_apart else _CHANNEL) if axis in varying else (_BATCH if is_apart else _POSITION)

        dimensions = binding.arrangement.dimensions[self.input]
        factors = [[(binding.sizes[slot], place(slot[0])) for slot in slots] for slots in dimensions]
        return Grouping(factors)


class Grouping:
    """An input as [batch, group, channel, position].

    Each batch and group has its own statistics. Group and channel are what the scale and the shift vary along.
    """

    def __init__(self, dimensions: list[list[tuple[int, int]]]) -> None:
        """Each dimension is a product of factors, and each of those has a size and a place among the four."""
        self._dimensions = dimensions
        self._factors = factors = [factor for each in dimensions for factor in each]
        self._order = sorted(range(len(factors)), key=lambda at: factors[at][1])
        self._view = [math.prod([size for size, place in factors if place == each]) for each in range(4)]

    def grouped(self, values: Tensor) -> Tensor:
        return values.reshape([size for size, _ in self._factors]).permute(self._order).reshape(self._view)

    def ungrouped(self, values: Tensor) -> Tensor:
        """Values that are the same at every position come back with size 1 along those dimensions."""
        is_shared = values.shape[_POSITION] != self._view[_POSITION]
        if is_shared and any(len(each) > 1 and _POSITION in (place for _, place in each) for each in self._dimensions):
            values, is_shared = values.expand(self._view), False

        def size(factor: tuple[int, int]) -> int:
            return 1 if is_shared and factor[1] == _POSITION else factor[0]

        values = values.reshape([size(self._factors[at]) for at in self._order])
        values = values.permute([self._order.index(at) for at in range(len(self._order))])
        return values.reshape([math.prod(map(size, each)) for each in self._dimensions])


def _mean(values: Tensor) -> Tensor:
    return values.mean((2, 3), keepdim=True)


class Groups:
    """Error bounds, on tensors seen as [batch, group, channel, position].

    They are first order in mean/std, so a fused `x*a + b` passes and a one-pass variance does not.
    """

    def __init__(self, kind: Normalised, run: Evaluation) -> None:
        self.kind, self.run, self.eps = kind, run, run.args[kind.eps]
        self.grouping, self.has_quick_bound = kind.grouping(run), kind.centred
        self.x = self.grouping.grouped(run.args[kind.input])
        self.n = self.x.shape[_CHANNEL] * self.x.shape[_POSITION]
        scale, shift = run.args.get(kind.scale), run.args.get(kind.shift)
        self.gamma: Bound = 1.0 if scale is None else self._per_channel(scale)
        self.beta: Bound = 0.0 if shift is None else self._per_channel(shift)

    def errors(self) -> dict[str, Callable[[Precision], Tensor]]:
        """The bound of each result and gradient that there may be."""
        kind = self.kind
        return {OUTPUT: self.output, kind.input: self.input, kind.scale: self.weight, kind.shift: self.bias}

    def estimate(self, x: Estimate) -> Estimate:
        """The normalised values, step by step."""
        centred = x - x.mean((2, 3), keepdim=True) if self.kind.centred else x
        return centred * (centred.square().mean((2, 3), keepdim=True) + self.eps).rsqrt()

    @lazy
    def mean(self) -> Tensor:
        return _mean(self.x) if self.kind.centred else self.x.new_zeros((*self.x.shape[:2], 1, 1))

    @lazy
    def variance(self) -> Tensor:
        return _mean((self.x - self.mean).square_())

    @lazy
    def r(self) -> Tensor:
        return (self.variance + self.eps).rsqrt_()

    @lazy
    def mean_size(self) -> Tensor:
        return _mean(self.x.abs()) if self.kind.centred else self.mean

    def _per_channel(self, values: Tensor) -> Tensor:
        return values.abs().view(*self.x.shape[1:3], 1)

    @lazy
    def z(self) -> Tensor:
        return (self.x - self.mean).abs_().mul_(self.r)

    @lazy
    def g(self) -> Tensor:
        return self.grouping.grouped(self.run.gradient.abs())

    def _sum_unit(self, p: Precision) -> float:
        """The relative error of a sum over a group, in any order of addition."""
        share = p.unit * self.n
        # Terms with few distinct values round the same way each time; and a long sum absorbs the smallest ones.
        repeats = 1 / 4 if not self.run.spread else 1 / 32 if p.half or p.half_unit else 0
        return p.unit * (4 + 2 * math.sqrt(self.n)) + share * (repeats + math.sqrt(share) / 10)

    def moment_errors(self, p: Precision) -> tuple[Tensor, Tensor]:
        """The absolute errors of the mean and of the variance."""
        u, n, mean, std = p.unit, self.n, self.mean.abs(), self.variance.sqrt()
        # Values closer together than a running sum can tell apart all round the same way.
        drift = torch.where(std < 2 * u * n * mean, u * n / 2, 0.0)
        d_mean = u * (4 + math.sqrt(n)) * self.mean_size + (drift + p.lenient_unit) * mean
        d_variance = self._sum_unit(p) * self.variance + d_mean.square() + 4 * u * mean * std + n * p.tiny
        if not self.run.spread:  # after one huge term, the n equal ones all round one way, each by up to its last place
            d_variance += u * (self.x - self.mean).square_().amax((2, 3), keepdim=True)
        return d_mean, d_variance

    def normalised_error(self, p: Precision) -> tuple[Tensor, Tensor]:
        """The relative error of r, and the absolute error of the normalised values."""
        (d_mean, d_variance), u, n, mean = self.moment_errors(p), p.unit, self.n, self.mean.abs()
        rho = d_variance * self.r.square() / 2 + 4 * u
        if p.lenient_unit:
            rho += self.half_statistics(p)
        rho = p.unless_overflow(rho, (self.variance + mean.square()) * n)
        dz = self.r * (d_mean + 2 * u * (self.x.abs() + mean) + n * p.tiny) + self.z * rho
        return rho, dz

    def half_statistics(self, p: Precision) -> Tensor:
        """The relative error of r where eps, the variance, r and the normalised values are each rounded to half."""
        # A small eps is subnormal in float16, or zero. Where the variance does not outweigh that, r may be anything.
        share = p.lenient_tiny * self.r.square()
        return torch.where(share < 1 / 2, share + p.lenient_tiny / self.r + 3 * p.lenient_unit, torch.inf)

    def shaped(self, error: Callable[[Precision], Tensor], name: str, p: Precision) -> Tensor:
        if name in (OUTPUT, self.kind.input):
            return self.grouping.ungrouped(error(p))
        return error(p).reshape(self.run.results[name].shape)

    def quick(self, p: Precision) -> Tensor:
        """The mean's share of `output`, one number for each channel, with the mean square in place of the variance."""
        x = self.x.numpy()  # NumPy's calls cost a fraction of torch's
        gamma, beta = (each.numpy() if isinstance(each, Tensor) else each for each in (self.gamma, self.beta))
        squares = torch.linalg.vector_norm(self.x, dim=(2, 3), keepdim=True).numpy() ** 2
        positions = max(QUICK_POSITIONS, x.shape[3] // 8)
        least_size = np.abs(x[..., :positions]).sum((2, 3), keepdims=True)
        error = least_size * (p.unit * (4 + math.sqrt(self.n)) / self.n) / np.sqrt(squares / self.n + self.eps)
        error = error * gamma + np.full((*x.shape[1:3], 1), 2 * p.unit) * beta
        return self.grouping.ungrouped(torch.from_numpy(error))

    def output(self, p: Precision) -> Tensor:
        error = self.gamma * self.normalised_error(p)[1] + (2 * p.unit * self.beta + 4 * p.tiny)
        if p.lenient_unit and (shift := self.run.args.get(self.kind.shift)) is not None:
            error += self._per_channel(shift - shift.to(p.dtype))  # a float32 shift may be kept in half too
        return error

    def input(self, p: Precision) -> Tensor:
        (rho, dz), z, f = self.normalised_error(p), self.z, self._sum_unit(p)
        h = self.g * self.gamma
        mean_h, mean_hz = _mean(h) if self.kind.centred else 0.0, _mean(h * z)
        from_r = rho * (h + mean_h + 3 * z * mean_hz)
        from_sums = f * mean_h + dz * mean_hz + (z + dz) * (_mean(h * dz) + f * mean_hz)
        return p.unless_overflow(self.r * (from_r + from_sums) + 4 * p.tiny, 16 * self.r**-3)  # kernels form r^3

    def weight(self, p: Precision) -> Tensor:
        inherited = (self.g * self.normalised_error(p)[1]).sum((0, 3)).view(-1)
        return self._channel_sum(p, self.g * self.z, self.kind.scale) + inherited

    def bias(self, p: Precision) -> Tensor:
        return self._channel_sum(p, self.g, self.kind.shift)

    def _channel_sum(self, p: Precision, terms: Tensor, name: str) -> Tensor:
        exact = self.run.results[name].reshape(-1)
        return p.sum_error(terms.shape[0] * terms.shape[3], terms.sum((0, 3)).view(-1), exact)
