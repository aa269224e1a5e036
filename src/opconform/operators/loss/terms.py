"""What the losses' bounds share: a loss for each sample, and the sum or the mean of those."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.lazy import lazy
from opconform.numerics.estimate import Estimate
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Bound, Precision
from opconform.numerics.stored import half_rounding, stored_dtypes, working_precision
from opconform.operators.loss.declared import reduction_of

#: Among a block's arguments, the `Divisor` of the whole call.
WHOLE = "divisor of the whole"
#: The most additions in a row that an allowed sum in half may take.
HALF_RUN = 32


class Divisor(NamedTuple):
    """What a mean is divided by."""

    value: float
    #: Where it is a sum of weights: how many, and the sum of their sizes.
    terms: int = 0
    magnitude: float = 0.0

    @classmethod
    def of_weights(cls, weights: Tensor) -> Divisor:
        return cls(
            weights.sum(dtype=torch.float64).item(), weights.numel(), weights.abs().sum(dtype=torch.float64).item()
        )


@dataclass(frozen=True)
class Arithmetic:
    """That of one result. `half` and `half_tiny` are what storing a step's result in a half may cost."""

    precision: Precision
    half: float
    half_tiny: float

    @property
    def unit(self) -> float:
        """Of a step inside a kernel."""
        return self.precision.unit + self.precision.lenient_unit

    @property
    def tiny(self) -> float:
        return self.precision.tiny + self.precision.lenient_tiny

    def approximate(self, roundings: Any, steps: int = 1) -> Any:
        """The error of functions that are off by so many roundings. In an allowed half, each step is off by one."""
        return roundings * self.precision.unit + steps * self.precision.lenient_unit

    def short_sum(self, terms: int, magnitude: Tensor, exact: Tensor) -> Tensor:
        """The error of a sum over the classes, or of weights, which no block cuts.

        Even where halves are allowed, it must be taken in short runs or in a tree. One long run would lose every
        digit, and an allowance for that would excuse a softmax that is missing altogether.
        """
        strict = replace(self.precision, blocks=1, lenient_unit=0.0, half_overflows=False)
        in_half = self.precision.lenient_unit * (2 + min(terms, HALF_RUN) / 2)
        return strict.sum_error(terms, magnitude, exact) + in_half * magnitude


class Terms:
    """The bounds of one call. A subclass gives each sample's loss, its error, and the errors of the gradients."""

    #: The tensors in which NaN and infinity are judged.
    judged: tuple[str, ...] = ("input",)

    def __init__(self, run: Evaluation) -> None:
        self.run, self.args, self.reduction = run, run.args, reduction_of(run.args)

    @staticmethod
    def divisor_of(args: Arguments) -> Divisor:
        """For real or float64 arguments."""
        raise NotImplementedError

    @lazy
    def losses(self) -> Tensor:
        """Of each sample. Where the reference multiplies an infinity by zero, these leave that term out."""
        raise NotImplementedError

    def loss_errors(self, a: Arithmetic) -> Tensor:
        raise NotImplementedError

    def gradient_error(self, name: str, a: Arithmetic) -> Tensor:
        raise NotImplementedError

    def estimate(self, **args: Any) -> Estimate:
        """Each sample's loss, step by step, for the bounds of second derivatives."""
        raise NotImplementedError

    def stored_reductions(self) -> int:
        """How many stored steps torch takes between the samples' losses and their sum or mean."""
        return 0

    def largest_stored(self, name: str) -> Tensor | float:
        """For each sample's loss or each element of a gradient, the largest value that torch stores on the way."""
        return 0.0

    def other_answer(self, name: str) -> Tensor | None:
        """What is right too, where it is finite and the reference's result is not."""
        if name != OUTPUT:
            return None
        return self.losses.reshape(self.run.results[name].shape) if self.reduction == "none" else self._total()

    # Reductions

    @lazy
    def divisor(self) -> Divisor:
        return (self.args.get(WHOLE) or self.divisor_of(self.args)) if self.reduction == "mean" else Divisor(1.0)

    @lazy
    def share(self) -> float:
        """Each sample's, of the mean. With a divisor of zero every result is exactly zero, or else not finite."""
        return 1 / abs(self.divisor.value) if self.divisor.value else 0.0

    def _total(self) -> Tensor:
        return self.losses.sum() / self.divisor.value

    def divisor_error(self, a: Arithmetic, *, stored: bool) -> float:
        """A relative error. A sum of weights that is `stored` in a half may overflow, and then no bound holds."""
        value, terms, magnitude = self.divisor
        if self.reduction != "mean":
            return 0.0
        error = a.approximate(8, 2)  # a reciprocal, and a product
        if terms > 1:
            sizes = torch.tensor([magnitude, value], dtype=torch.float64)
            error += a.short_sum(terms, sizes[0], sizes[1]).item() * self.share
        if stored:
            error += math.inf if magnitude > self._top else a.half + a.half_tiny * self.share
        return error / (1 - error) if error < 1 / 2 else math.inf

    def output_error(self, a: Arithmetic) -> Tensor:
        errors, exact = self.loss_errors(a), self.run.results[OUTPUT]
        if self.reduction == "none":
            return errors.reshape(exact.shape)
        losses, steps = self.losses, self.stored_reductions()
        magnitude, total = losses.abs().sum(), losses.sum()
        error = errors.sum() + a.precision.sum_error(losses.numel(), magnitude, total)
        error += steps * (a.half * magnitude + a.half_tiny)
        relative = self.divisor_error(a, stored=steps > 0)
        return (error * (1 + relative) + total.abs() * relative) * self.share + a.tiny + steps * a.half_tiny

    @lazy
    def g(self) -> Tensor:
        """The size of what the backward pass multiplies each sample's derivative by."""
        return self.run.gradient.abs() * self.share

    def gathered(self, name: str, a: Arithmetic, errors: Tensor, sizes: Tensor) -> Tensor:
        """A gradient's error, from those of its tensor's uses. torch stores each use's, and then adds them."""
        exact = self.run.results[name]
        if errors.shape == exact.shape:
            return errors
        stored = (errors + a.half * (sizes + errors) + a.half_tiny / 2).sum_to_size(exact.shape)
        magnitude = sizes.sum_to_size(exact.shape)
        return stored + a.precision.sum_error(errors.numel() // max(exact.numel(), 1), magnitude, exact)

    def formula(self, **args: Any) -> Estimate:
        losses = self.estimate(**args)
        if self.reduction == "none":
            return losses.view(self.run.results[OUTPUT].shape)
        return losses.sum() / self.divisor.value

    # Expectations

    @lazy
    def _dtypes(self) -> set[torch.dtype]:
        return stored_dtypes(self.run)

    @lazy
    def _top(self) -> float:
        return min(torch.finfo(each).max for each in self._dtypes)

    def bounds(self) -> Bounds:
        return {
            name: Expected(exact, partial(self._error, name), otherwise=partial(self._nearest, name))
            for name, exact in self.run.results.items()
        }

    def _error(self, name: str, precision: Precision, target: Tensor | None = None) -> Bound:
        a = Arithmetic(working_precision(precision, self._dtypes), *half_rounding(self._dtypes))
        error = self.output_error(a) if name == OUTPUT else self.gradient_error(name, a)
        return error.where((self.run.results[name] if target is None else target).isfinite(), 0)

    def _may_overflow(self, name: str) -> Tensor:
        peak = torch.as_tensor(self.largest_stored(name), dtype=torch.float64)
        overflows, shape = peak > self._top * (1 - 2**-6), self.run.results[name].shape
        if name == OUTPUT and self.reduction != "none":
            total = self.losses.abs().sum()
            top = self._top if self.stored_reductions() else torch.finfo(torch.float32).max
            return overflows.any() | ((total > top * (1 - 2**-6)) & total.isfinite())
        if overflows.dim() and overflows.numel() != math.prod(shape):
            return overflows.sum_to_size(shape) > 0
        return overflows.reshape(shape) if overflows.dim() else overflows

    def _nearest(self, name: str, got: Tensor, precision: Precision) -> Expected:
        """The order of the steps decides between NaN and infinity, but not the sign of an infinity."""
        target, got = self.run.results[name], got.double()
        if (other := self.other_answer(name)) is not None:
            target = torch.where(target.isnan() & got.isfinite() & other.isfinite(), other, target)
        is_excused = (~target.isfinite() & (got != -target)) | self._may_overflow(name)
        target = torch.where(is_excused & ~got.isfinite(), got, target)
        return Expected(target, partial(self._error, name, target=target))


def finite(values: Tensor) -> Tensor:
    """With zero for NaN and infinity, which bring no rounding."""
    return values.nan_to_num(0, 0, 0)


def weighed(values: Tensor, weights: Tensor) -> Tensor:
    """Their product, where a weight of zero drops even an infinity."""
    return (values * weights).masked_fill_(weights == 0, 0)
