"""The bounds of the losses that have a term for each element: mse_loss and binary cross entropy with logits."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.lazy import lazy
from opconform.numerics.estimate import Estimate
from opconform.numerics.evaluation import Evaluation
from opconform.operators.loss.terms import Arithmetic, Divisor, Terms, finite, weighed

#: In roundings: an exponential, a sum, and a logarithm or a division. Fast kernels have only this absolute error.
SIGMOID = 16


def _element_count(args: Arguments) -> Divisor:
    return Divisor(math.prod(torch.broadcast_shapes(args["input"].shape, args["target"].shape)))


class SquaredErrorTerms(Terms):
    """Without a weight it is one kernel, though a sum or a mean may take the squares from a stored tensor.

    With a weight, torch builds it from plain arithmetic on every device.
    """

    judged = ("input", "target")

    def __init__(self, run: Evaluation) -> None:
        super().__init__(run)
        self.weight = run.args["weight"]
        self.is_weighted = self.weight is not None
        self.w = self.weight.double().abs() if self.is_weighted else 1.0

    @staticmethod
    def divisor_of(args: Arguments) -> Divisor:
        return _element_count(args) if args["weight"] is None else Divisor.of_weights(args["weight"].double())

    @lazy
    def difference(self) -> Tensor:
        return self.args["input"].double() - self.args["target"].double()

    @lazy
    def _conversion(self) -> Tensor | float:
        """The size of an integer operand, which is rounded to the other's dtype first."""
        integers = [each for each in (self.args["input"], self.args["target"]) if not each.is_floating_point()]
        return integers[0].double().abs() if integers else 0.0

    @lazy
    def losses(self) -> Tensor:
        squares = self.difference.square()
        return weighed(squares, self.weight) if self.is_weighted else squares

    def _difference_error(self, a: Arithmetic) -> Tensor:
        own = finite(self.difference).abs_() * (a.unit + a.half * self.is_weighted)
        return own + (a.unit + a.half) * self._conversion

    def loss_errors(self, a: Arithmetic) -> Tensor:
        size, d_size = finite(self.difference).abs_(), self._difference_error(a)
        steps = self.is_weighted + (self.reduction != "none")
        error = d_size * (2 * size + d_size) + (size + d_size).square_() * (2 * a.unit + math.expm1(steps * a.half))
        floor = steps * a.half_tiny / 2 + a.tiny
        return (error + floor) * self.w + floor

    def stored_reductions(self) -> int:
        return int(self.is_weighted and self.reduction == "mean")

    def largest_stored(self, name: str) -> Tensor | float:
        size = finite(self.difference).abs()
        if name == OUTPUT:
            return size.square() * (1 + self.w * self.is_weighted) * (self.is_weighted or self.reduction != "none")
        is_stored = self.is_weighted or size.shape != self.args[name].shape
        return 2 * size * (self.is_weighted + self.g * self.w) * is_stored

    def gradient_error(self, name: str, a: Arithmetic) -> Tensor:
        size, factor, steps = finite(self.difference).abs_(), 2 * self.g * self.w, 3 * self.is_weighted
        relative = 3 * a.unit + math.expm1(steps * a.half) + self.divisor_error(a, stored=self.is_weighted)
        floor = (steps * a.half_tiny / 2 + a.tiny) * (1 + 2 * size * (1 + self.w))
        errors = factor * (self._difference_error(a) * (1 + relative) + size * relative) + floor
        return self.gathered(name, a, errors, factor * size)

    def estimate(self, **args: Any) -> Estimate:
        squares = (args["input"] - args["target"]).square()
        return squares * self.weight if self.is_weighted else squares


class BinaryTerms(Terms):
    """The loss is w * ((1 - t) * x - (1 + (p - 1) * t) * logsigmoid(x)).

    On every device torch builds it and its gradients from plain arithmetic, in which the two terms may cancel.
    """

    def __init__(self, run: Evaluation) -> None:
        super().__init__(run)
        self.x, self.t = run.args["input"], run.args["target"]
        self.has_weight, self.has_positive = (run.args[name] is not None for name in ("weight", "pos_weight"))
        self.weight, self.p = (
            self.x.new_ones(()) if run.args[name] is None else run.args[name].double()
            for name in ("weight", "pos_weight")
        )

    divisor_of = staticmethod(_element_count)

    @lazy
    def losses(self) -> Tensor:
        positive, negative = F.logsigmoid(self.x), F.logsigmoid(-self.x)
        return -weighed(weighed(positive, self.p * self.t) + weighed(negative, 1 - self.t), self.weight)

    @lazy
    def _size(self) -> Tensor:
        return finite(self.x).abs_()

    @lazy
    def _log_size(self) -> Tensor:
        return finite(F.logsigmoid(self.x)).abs_()

    @lazy
    def _factor_size(self) -> Tensor | float:
        """Of the logarithm's factor, however its terms are grouped."""
        return 1 + (self.p.abs() + 1) * self.t.abs() if self.has_positive else 1.0

    def loss_errors(self, a: Arithmetic) -> Tensor:
        logarithm = self._log_size * self._factor_size
        # A fused kernel may take x * t from max(x, 0).
        error = 4 * a.unit * self._size * (1 + self.t.abs())
        error += a.approximate(SIGMOID, 4) * (logarithm + self._factor_size)
        later = self.has_weight + (self.reduction != "none" or self.run.real["target"].dtype != self.run.dtype)
        if a.half:
            error += math.expm1(2 * a.half) * self._size * (1 - self.t).abs()
            error += math.expm1((1 + 4 * self.has_positive) * a.half) * logarithm + 3 * a.half_tiny * self._factor_size
        error = error * self.weight.abs()
        return error + math.expm1(later * a.half) * (finite(self.losses).abs() + error) + a.half_tiny + a.tiny

    def largest_stored(self, name: str) -> Tensor | float:
        if name == "input":
            return 0.0
        return (self._size * (1 + self.t.abs()) + self._log_size * self._factor_size) * self.weight.abs().clamp(min=1)

    def gradient_error(self, name: str, a: Arithmetic) -> Tensor:
        if name == "input":  # (p * t + 1 - t) * sigmoid(x) - p * t
            positive = (self.p * self.t).abs()
            error = a.approximate(SIGMOID, 4) * (self._factor_size + positive) + 2 * a.half_tiny * self._factor_size
            steps = 1 + 4 * self.has_positive
            error += math.expm1(steps * a.half) * finite(self.x.sigmoid()) * self._factor_size
            error += a.half * positive * self.has_positive
        else:  # logsigmoid(-x) - p * logsigmoid(x), which is -x where p is 1
            sizes = self._size + (1 + self.p.abs()) * (self._log_size + 1)
            error = a.approximate(SIGMOID, 4) * sizes + math.expm1(2 * a.half) * sizes * self.has_positive
        relative = math.expm1((2 + self.has_weight) * (a.unit + a.half)) + self.divisor_error(a, stored=False)
        error = error * (self.g * self.weight.abs() * (1 + relative)) + finite(self.run.results[name]).abs() * relative
        return error + (a.half_tiny + 2 * a.tiny) * (1 + self.weight.abs())

    def estimate(self, **args: Any) -> Estimate:
        x, t, is_negative = args["input"], args["target"], self.x < 0
        softplus = x.where(is_negative, -x).exp().log1p() - x.where(is_negative, 0)
        return ((1 - t) * x + softplus * (t * (self.p - 1) + 1)) * self.weight
