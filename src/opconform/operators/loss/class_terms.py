"""The bounds of nll_loss and cross_entropy, on inputs seen as [batch, class, position].

Each sample's loss is -sum(q * l). `l` is the input or its log-softmax, and `q` holds the target, the smoothing and the
weights. On every device torch builds cross entropy from log_softmax and nll_loss, or from plain arithmetic, and stores
each step's result. So a rounding to half is admitted there, while a fused kernel's float32 steps are admitted too.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.lazy import lazy
from opconform.numerics.estimate import ULPS, Estimate
from opconform.numerics.evaluation import Evaluation
from opconform.operators.loss.declared import has_probabilities
from opconform.operators.loss.terms import Arithmetic, Divisor, Terms, finite, weighed

#: The most stored steps that lie between `l` and a sample's loss, or between the incoming gradient and that of `l`:
#: the smoothing's product and sum, the weight, the target, and the sum over the classes or the mean's division.
DENSE_STEPS = 5
#: In roundings. An exponential also errs in proportion to its argument, and a logarithm near 1 by a fixed amount.
EXP, EXP_GROWTH, LOG, LOG_FLOOR = 2 * ULPS["exp"], 2.4, 2 * ULPS["log"], 8


def by_class(values: Any) -> Any:
    shape = values.shape if len(values.shape) > 1 else (1, *values.shape)
    return values.reshape(*shape[:2], math.prod(shape[2:]))


class NllTerms(Terms):
    def __init__(self, run: Evaluation) -> None:
        super().__init__(run)
        self.x = by_class(run.args["input"])
        self.classes, self.samples = self.x.shape[1], (self.x.shape[0], 1, self.x.shape[2])
        self.has_probabilities, self.smoothing = has_probabilities(run.args), max(run.args.get("label_smoothing", 0), 0)
        #: Whether every class has a part in a sample's loss.
        self.is_dense = self.has_probabilities or self.smoothing > 0
        weight = run.args["weight"]
        self.w = self.x.new_ones(1, self.classes, 1) if weight is None else weight.double().view(1, -1, 1)

    @staticmethod
    def divisor_of(args: Arguments) -> Divisor:
        target, weight = args["target"], args["weight"]
        if has_probabilities(args):
            return Divisor(target.numel() // max(target.shape[target.dim() > 1], 1))
        classes = target.long()[target.long() != args["ignore_index"]]
        if weight is not None:
            return Divisor.of_weights(weight[classes])
        # A count is exact in float32, but torch stores it like a sum of weights.
        return Divisor(len(classes), len(classes) if len(classes) > 2**24 else 0, len(classes))

    @lazy
    def counted(self) -> Tensor:
        """The samples that are not ignored."""
        if self.has_probabilities:
            return torch.ones(self.samples, dtype=torch.bool)
        return self.args["target"].long().view(self.samples) != self.args["ignore_index"]

    @lazy
    def chosen(self) -> Tensor:
        return self.args["target"].long().view(self.samples) * self.counted

    @lazy
    def chosen_weights(self) -> Tensor:
        return self.w.view(-1)[self.chosen] * self.counted

    @lazy
    def q(self) -> Tensor:
        if self.has_probabilities:
            return (by_class(self.args["target"]) * (1 - self.smoothing) + self.smoothing / self.classes) * self.w
        spread = self.w * (self.smoothing / self.classes) * self.counted
        return spread.scatter_add_(1, self.chosen, self.chosen_weights * (1 - self.smoothing))

    @lazy
    def q_size(self) -> Tensor:
        """A negative target may cancel the smoothing, but not its rounding."""
        if self.has_probabilities and self.smoothing:
            sizes = by_class(self.args["target"]).abs() * (1 - self.smoothing) + self.smoothing / self.classes
            return sizes * self.w.abs()
        return self.q.abs()

    @lazy
    def logs(self) -> Tensor:
        """`l`."""
        return self.x

    @lazy
    def losses(self) -> Tensor:
        if self.is_dense:
            return -weighed(self.logs, self.q).sum(1, keepdim=True)
        return -weighed(self.logs.gather(1, self.chosen), self.chosen_weights)

    def loss_errors(self, a: Arithmetic) -> Tensor:
        if self.args["weight"] is None:
            return torch.zeros(self.samples, dtype=torch.float64)
        return a.unit * finite(self.losses).abs() + a.tiny

    @lazy
    def g(self) -> Tensor:
        sizes = self.run.gradient.abs() * self.share
        return sizes.view(self.samples) if self.reduction == "none" else sizes

    def _log_gradient_error(self, a: Arithmetic, steps: int) -> Tensor:
        """Of the gradient of `l`, after so many stored steps. The mean's divisor comes from a stored total."""
        relative = (steps + 2) * a.unit + math.expm1(steps * a.half)
        divisor = self.divisor_error(a, stored=not self.has_probabilities)
        # What underflows at one step is scaled by those that follow.
        growth = max(self.w.abs().max().item(), 1) * max(self.share, 1)
        if self.has_probabilities:
            growth *= max(self.args["target"].abs().max().item(), self.g.max().item(), 1)
        floor = (steps * a.half_tiny / 2 + 2 * a.tiny) * growth
        error = self.q_size * (self.g * (relative + divisor * (1 + relative))) + floor
        return error.masked_fill_(self.q_size == 0, 0)

    def gradient_error(self, name: str, a: Arithmetic) -> Tensor:
        return self._log_gradient_error(a, 0).view(self.run.results[name].shape)

    def estimate(self, **args: Any) -> Estimate:
        return -(by_class(args["input"]) * self.q).sum(1)


class CrossEntropyTerms(NllTerms):
    @lazy
    def logs(self) -> Tensor:
        return self.x.log_softmax(1)

    @lazy
    def log_sizes(self) -> Tensor:
        return finite(self.logs).abs_()

    @lazy
    def _log_of_sum(self) -> Tensor:
        """Of the exponentials, after the largest input is subtracted."""
        return finite(-self.logs.amax(1, keepdim=True))

    @lazy
    def _normaliser(self) -> Tensor:
        """The size of the log-sum-exp."""
        return finite(self.x.amax(1, keepdim=True) + self._log_of_sum).abs_()

    def _log_error(self, a: Arithmetic, sizes: Tensor) -> Tensor:
        """For elements of `l` of these sizes. A kernel may subtract the whole log-sum-exp, which it has rounded."""
        one = torch.ones((), dtype=torch.float64)
        # A class's share times its distance from the largest input adds up to no more than log(classes).
        of_terms = a.approximate(EXP) + a.approximate(1 + EXP_GROWTH) * math.log(self.classes)
        of_sum = a.short_sum(self.classes, one, one) + of_terms
        of_log = a.approximate(LOG_FLOOR, 0) + a.approximate(LOG) * self._log_of_sum
        # The largest input is itself a float, so the rounded log-sum-exp is no further off than that.
        shared = of_sum + of_log + torch.minimum(2 * a.unit * self._normaliser, 2 * self._log_of_sum + of_sum)
        return sizes * (a.approximate(2) + a.half) + (shared * (1 + a.half) + a.half_tiny / 2)

    def loss_errors(self, a: Arithmetic) -> Tensor:
        if not self.is_dense:
            errors = self._log_error(a, finite(self.logs.gather(1, self.chosen)).abs())
            return errors * self.chosen_weights.abs() + super().loss_errors(a)
        inherited = (self.q_size * self._log_error(a, self.log_sizes)).sum(1, keepdim=True)
        size, total = (self.q_size * self.log_sizes).sum(1, keepdim=True), self.q_size.sum(1, keepdim=True)
        # A fused kernel sums q * x, and subtracts that from a multiple of the log-sum-exp.
        fused = size + 2 * total * self._normaliser
        error = inherited + a.short_sum(self.classes, fused, fused) + math.expm1(DENSE_STEPS * a.half) * size
        underflow = self.classes + self.log_sizes.sum(1, keepdim=True) * max(self.w.abs().max().item(), 1)
        return (error + a.half_tiny * (underflow if self.has_probabilities else 2)) * self.counted

    def stored_reductions(self) -> int:
        return 2 if self.is_dense else 0

    def largest_stored(self, name: str) -> Tensor | float:
        if name == "input":
            return 0.0
        if name != OUTPUT:
            return self.log_sizes * self.w.abs().clamp(min=1)
        if not self.is_dense:
            return self.log_sizes.gather(1, self.chosen) * self.counted
        sizes = self.log_sizes * self.w.abs().clamp(min=1)
        if self.has_probabilities:
            return torch.maximum(sizes.amax(1, keepdim=True), (self.log_sizes * self.q_size).sum(1, keepdim=True))
        # torch adds up the smoothing's terms before it scales them.
        sums = sizes.sum(1, keepdim=True) * self.counted
        return sums if self.reduction == "none" else sums.sum()

    def other_answer(self, name: str) -> Tensor | None:
        """A kernel may skip an ignored sample, where torch multiplies its NaN by zero."""
        if name == "input":
            return torch.where(self.counted, torch.nan, 0.0).expand(self.x.shape).reshape(self.args["input"].shape)
        return super().other_answer(name)

    def gradient_error(self, name: str, a: Arithmetic) -> Tensor:
        error = self._input_error(a) if name == "input" else self._target_error(a)
        return error.view(self.run.results[name].shape)

    def _input_error(self, a: Arithmetic) -> Tensor:
        """The gradient is G - exp(l) * sum(G), for the gradient G of `l`. Each class has its own bound."""
        own = self._log_gradient_error(a, DENSE_STEPS if self.is_dense else 2)
        total = self.q_size.sum(1, keepdim=True) * self.g
        d_total = own.sum(1, keepdim=True) + (a.short_sum(self.classes, total, total) if self.is_dense else 0)
        d_log = self._log_error(a, self.log_sizes).add_(self.log_sizes, alpha=a.approximate(EXP_GROWTH, 0))
        logs = self.logs.nan_to_num(-math.inf, neginf=-math.inf)
        p, most = logs.exp(), (logs + d_log).clamp_(max=0).exp_()
        d_p = torch.maximum(most - p, p * d_log.clamp_(max=1)).add_(most, alpha=a.approximate(EXP + 2, 3))
        # An exponential may be flushed to zero, and a fused kernel may store the gradient before it applies g.
        floor = (
            a.precision.smallest_normal * total + (a.half_tiny / 2 * self.g / (self.share or 1) + a.tiny) * self.counted
        )
        return own.addcmul_(d_p, total).addcmul_(most, d_total).add_(floor)

    def _target_error(self, a: Arithmetic) -> Tensor:
        factor = self.w.abs() * self.g * (1 - self.smoothing)
        relative = math.expm1(DENSE_STEPS * (a.unit + a.half)) + self.divisor_error(a, stored=False)
        floor = (2 * a.half_tiny + 2 * a.tiny) * (1 + self.log_sizes * (1 + self.w.abs()))
        # A fused kernel may scale the input and the log-sum-exp apart, and subtract them last.
        d_log = self._log_error(a, self.log_sizes) + 2 * a.unit * (2 * self._normaliser + self.log_sizes)
        return factor * (d_log * (1 + relative) + self.log_sizes * relative) + floor

    def estimate(self, **args: Any) -> Estimate:
        q: Any = self.q
        if self.has_probabilities:
            q = (by_class(args["target"]) * (1 - self.smoothing) + self.smoothing / self.classes) * self.w
        return -(by_class(args["input"]).log_softmax(1) * q).sum(1)
