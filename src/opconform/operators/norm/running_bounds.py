"""The bounds of batch norm and instance norm: their running statistics, and evaluation by those."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from opconform.numerics.estimate import Estimate
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.normalised import Groups, Normalised
from opconform.numerics.precision import Precision

#: In roundings: eps is rounded and added, and a square root and a division each take up to three ulps.
RECIPROCAL_ROOT = 12


@dataclass(frozen=True)
class RunningNormalised(Normalised):
    """`switch` names the flag under which the input's own statistics are used."""

    switch: str = "training"
    takes_all_results = True

    def groups(self, run: Evaluation) -> Groups:
        return (_Training if run.args[self.switch] else _Evaluating)(self, run)


class _Instances(Groups):
    """On every device torch makes instance norm a batch norm with a channel for each instance.

    So each instance's share of a parameter's gradient is stored, and rounded, before the shares are added.
    """

    def _stored_shares(self, p: Precision, shares: Tensor) -> Tensor | float:
        """What that storing costs each channel's sum."""
        if not p.half_unit or len(shares) == 1:
            return 0.0
        error = p.half_unit * shares.abs() + p.half_tiny / 2
        return error.masked_fill(shares.abs() > torch.finfo(p.dtype).max, torch.inf).sum(0).view(-1)

    def weight(self, p: Precision) -> Tensor:
        error = super().weight(p)
        shares = (self.grouping.grouped(self.run.gradient) * (self.x - self.mean) * self.r).sum(3)
        return error * (1 + p.half_unit) + self._stored_shares(p, shares)

    def bias(self, p: Precision) -> Tensor:
        return super().bias(p) + self._stored_shares(p, self.grouping.grouped(self.run.gradient).sum(3))


class _Training(_Instances):
    def errors(self) -> dict[str, Callable[[Precision], Tensor]]:
        updated = self.run.operator.updated(self.run.args)
        return super().errors() | {name: partial(self._running, tensor) for name, tensor in updated.items()}

    def moment_errors(self, p: Precision) -> tuple[Tensor, Tensor]:
        """Where halves are allowed, the sums behind the moments may be stored before they are divided."""
        d_mean, d_variance = super().moment_errors(p)
        if not p.lenient_unit:
            return d_mean, d_variance
        return d_mean + 2 * p.lenient_unit * self.mean_size, d_variance + 4 * p.lenient_unit * self.variance

    def _running(self, tensor: str, p: Precision) -> Tensor:
        d_mean, d_variance = self.moment_errors(p)
        if tensor == "running_mean":
            new, d_new = self.mean, d_mean
        else:  # a kernel may recover the variance from the r that it saves
            d_variance = d_variance + RECIPROCAL_ROOT * (p.unit + p.lenient_unit) * (self.variance + self.eps)
            d_variance = p.unless_overflow(d_variance, (self.variance + self.mean.square()) * self.n)
            d_variance = p.unless_half_overflow(d_variance, self.variance * self.n)
            new, d_new = (each * (self.n / (self.n - 1)) for each in (self.variance, d_variance))
        old, momentum = self.run.args[tensor].view(-1, 1, 1), self.run.args["momentum"]
        each = (1 - momentum) * old + momentum * new
        size = (1 + abs(momentum)) * old.abs() + (momentum * new).abs()
        error = abs(momentum) * d_new + 4 * ((p.unit + p.lenient_unit) * size + p.tiny + p.lenient_tiny)
        error, count = error.sum(0).view(-1), len(each)
        if count > 1:  # each instance updates a copy, and the copies are averaged
            total = p.sum_error(count, each.abs().sum(0), each.sum(0)).view(-1)
            error = error + total + self._stored_shares(p, each)
        return error / count


class _Evaluating(_Instances):
    """The statistics are constants, so each output depends on one input."""

    def __init__(self, kind: Normalised, run: Evaluation) -> None:
        super().__init__(kind, run)
        self.mean, self.variance = (run.args[name].view(1, -1, 1, 1) for name in ("running_mean", "running_var"))
        self.has_quick_bound = False

    def estimate(self, x: Estimate) -> Estimate:
        return (x - self.mean) * (x.lifted(self.variance) + self.eps).rsqrt()

    def _r_error(self, p: Precision) -> Tensor:
        rho = p.unit * (RECIPROCAL_ROOT + self.eps * self.r.square())  # a negative variance may cancel eps
        return rho + self.half_statistics(p) if p.lenient_unit else rho

    def normalised_error(self, p: Precision) -> tuple[Tensor, Tensor]:
        """As in training, the statistics may be folded into one x * a + b."""
        rho, unit = self._r_error(p), 3 * (p.unit + p.lenient_unit)
        return rho, self.r * (unit * (self.x.abs() + self.mean.abs()) + p.tiny) + self.z * rho

    def input(self, p: Precision) -> Tensor:
        return self.g * (self.gamma * self.r * (self._r_error(p) + 2 * p.unit)) + 4 * p.tiny

    def weight(self, p: Precision) -> Tensor:
        """The gradient of that folded form is the difference of two sums, over x and over the mean."""
        terms = self.g * self.r * (self.x.abs() + self.mean.abs())
        magnitude = terms.sum((0, 3)).view(-1)
        folded = replace(p, lenient_unit=0).sum_error(len(terms) * terms.shape[3], magnitude, magnitude.new_zeros(()))
        return super().weight(p) + folded
