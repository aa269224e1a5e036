"""Group norm."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Shape
from opconform.numerics.expected import Expected
from opconform.numerics.lazy import lazy
from opconform.numerics.precision import Bound, Precision
from opconform.ops.base import OUTPUT, Evaluation, Expectations, Op, Operands
from opconform.ops.blocks import Block, cut

#: Of a large group, the quick bound reads an eighth, and at least this many positions. More would raise it.
QUICK_POSITIONS = 4096


class GroupNorm(Op):
    is_linear = False

    def reference(self, args: Arguments) -> Any:
        if args["weight"] is None and args["bias"] is not None:  # torch's backward raises without a weight
            args = {**args, "weight": torch.ones_like(args["bias"])}
        return super().reference(args)

    def bounds(self, run: Evaluation) -> Expectations:
        groups = _Groups(run)
        errors = {OUTPUT: groups.output, "input": groups.input, "weight": groups.weight, "bias": groups.bias}
        expectations = {
            name: Expected(exact, partial(groups.shaped, errors[name], name)) for name, exact in run.results.items()
        }
        expectations[OUTPUT].quick = groups.quick
        return expectations

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        groups = operands.args["num_groups"]
        width = shape[1] // groups
        whole_batch = bool(set(operands.wrt) - {"input"})  # the parameters' gradients sum over it
        for batch, some in cut((1 if whole_batch else shape[0], groups), 2 * math.prod(shape)):
            channels = slice(some.start * width, some.stop * width)
            index = (slice(None) if whole_batch else batch, channels)
            pieces = {"input": index, "weight": (channels,), "bias": (channels,)}
            yield Block(pieces, index, partial(dict, num_groups=some.stop - some.start))


def _mean(values: Tensor) -> Tensor:
    return values.mean((2, 3), keepdim=True)


class _Groups:
    """Error bounds, on tensors seen as [batch, group, channel, position].

    They are first order in mean/std, so a fused `x*a + b` passes and a one-pass variance does not.
    """

    def __init__(self, run: Evaluation) -> None:
        self.run, args = run, run.args
        batch, channels = args["input"].shape[:2]
        self.x = args["input"].view(batch, args["num_groups"], channels // args["num_groups"], -1)
        self.n = self.x.shape[2] * self.x.shape[3]
        self.gamma: Bound = 1.0 if args["weight"] is None else self._per_channel(args["weight"])
        self.beta: Bound = 0.0 if args["bias"] is None else self._per_channel(args["bias"])

    @lazy
    def mean(self) -> Tensor:
        return _mean(self.x)

    @lazy
    def variance(self) -> Tensor:
        return _mean((self.x - self.mean).square_())

    @lazy
    def r(self) -> Tensor:
        return (self.variance + self.run.args["eps"]).rsqrt_()

    @lazy
    def mean_size(self) -> Tensor:
        return _mean(self.x.abs())

    def _per_channel(self, values: Tensor) -> Tensor:
        return values.abs().view(*self.x.shape[1:3], 1)

    @lazy
    def z(self) -> Tensor:
        return (self.x - self.mean).abs_().mul_(self.r)

    @lazy
    def g(self) -> Tensor:
        assert self.run.gradient is not None
        return self.run.gradient.abs().view(self.x.shape)

    def _sum_unit(self, p: Precision) -> float:
        """The relative error of a sum over a group, in any order of addition."""
        share = p.unit * self.n
        # Terms with few distinct values round the same way each time; and a long sum absorbs the smallest ones.
        repeats = 1 / 4 if not self.run.spread else 1 / 32 if p.half_unit else 0
        return p.unit * (4 + 2 * math.sqrt(self.n)) + share * (repeats + math.sqrt(share) / 10)

    def _normalised_error(self, p: Precision) -> tuple[Tensor, Tensor]:
        """The relative error of r, and the absolute error of the normalised values."""
        u, n, mean, std = p.unit, self.n, self.mean.abs(), self.variance.sqrt()
        # Values closer together than a running sum can tell apart all round the same way.
        drift = torch.where(std < 2 * u * n * mean, u * n / 2, 0.0)
        d_mean = u * (4 + math.sqrt(n)) * self.mean_size + (drift + p.lenient_unit) * mean
        d_variance = self._sum_unit(p) * self.variance + d_mean.square() + 4 * u * mean * std + n * p.tiny
        if not self.run.spread:  # after one huge term, the n equal ones all round one way, each by up to its last place
            d_variance += u * (self.x - self.mean).square_().amax((2, 3), keepdim=True)
        rho = d_variance * self.r.square() / 2 + 4 * u
        if p.lenient_unit:
            rho += self._half_statistics(p)
        rho = p.unless_overflow(rho, (self.variance + mean.square()) * n)
        dz = self.r * (d_mean + 2 * u * (self.x.abs() + mean) + n * p.tiny) + self.z * rho
        return rho, dz

    def _half_statistics(self, p: Precision) -> Tensor:
        """The relative error of r where eps, the variance, r and the normalised values are each rounded to half."""
        # A small eps is subnormal in float16, or zero. Where the variance does not outweigh that, r may be anything.
        share = p.lenient_tiny * self.r.square()
        return torch.where(share < 1 / 2, share + p.lenient_tiny / self.r + 3 * p.lenient_unit, torch.inf)

    def shaped(self, error: Any, name: str, p: Precision) -> Tensor:
        return error(p).reshape(self.run.results[name].shape)

    def quick(self, p: Precision) -> Tensor:
        """The mean's share of `output`, one number for each channel, with the mean square in place of the variance."""
        squares = torch.linalg.vector_norm(self.x, dim=(2, 3), keepdim=True).square_()
        least_r = squares.div_(self.n).add_(self.run.args["eps"]).rsqrt_()
        positions = max(QUICK_POSITIONS, self.x.shape[3] // 8)
        least_size = self.x[..., :positions].abs().sum((2, 3), keepdim=True)
        error = least_r.mul_(least_size).mul_(p.unit * (4 + math.sqrt(self.n)) / self.n)
        error = error * self.gamma + 2 * p.unit * self.beta
        shape = self.run.args["input"].shape
        return error.expand(*self.x.shape[:3], 1).reshape(*shape[:2], *[1] * (len(shape) - 2))

    def output(self, p: Precision) -> Tensor:
        return self.gamma * self._normalised_error(p)[1] + (2 * p.unit * self.beta + 4 * p.tiny)

    def input(self, p: Precision) -> Tensor:
        (rho, dz), z, f = self._normalised_error(p), self.z, self._sum_unit(p)
        h = self.g * self.gamma
        mean_h, mean_hz = _mean(h), _mean(h * z)
        from_r = rho * (h + mean_h + 3 * z * mean_hz)
        from_sums = f * mean_h + dz * mean_hz + (z + dz) * (_mean(h * dz) + f * mean_hz)
        return p.unless_overflow(self.r * (from_r + from_sums) + 4 * p.tiny, 16 * self.r**-3)  # kernels form r^3

    def weight(self, p: Precision) -> Tensor:
        inherited = (self.g * self._normalised_error(p)[1]).sum((0, 3)).view(-1)
        return self._channel_sum(p, self.g * self.z, "weight") + inherited

    def bias(self, p: Precision) -> Tensor:
        return self._channel_sum(p, self.g, "bias")

    def _channel_sum(self, p: Precision, terms: Tensor, name: str) -> Tensor:
        return p.sum_error(terms.shape[0] * terms.shape[3], terms.sum((0, 3)).view(-1), self.run.results[name])
