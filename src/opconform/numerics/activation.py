"""A sum followed by a ReLU, whose kink gives some gradients several right answers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.numerics.bounds import undecided
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.kinds import BoundKind
from opconform.numerics.precision import Precision

#: Each activation, and where it stops rising.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], float]] = {"relu": (F.relu, math.inf), "relu6": (F.relu6, 6)}
#: A bound below this many subnormals means that every product of the sum is zero.
ALL_ZERO = 2.0**40


class Activated(BoundKind):
    """Bounds for `activation(inner(...))`, from the bounds of `inner`.

    Where a sum lies within its bound of a kink, a correct kernel may land on either side, and so pass or block that
    output's whole gradient. Each gradient is allowed what those few outputs could add to it, and no more.
    """

    uses_matmul = True

    def __init__(
        self,
        activation: str,
        inner: Callable[[Arguments], Tensors],
        inner_bounds: Callable[[Evaluation], Bounds],
        magnitudes: Callable[[Evaluation], Tensors],
    ) -> None:
        self.inner, self.inner_bounds, self.magnitudes = inner, inner_bounds, magnitudes
        self.function, self.ceiling = ACTIVATIONS[activation]

    def bounds(self, run: Evaluation) -> Bounds:
        if not run.is_finite():
            return undecided(
                run.results, "an input is not finite, and the activation may hide or keep what comes of it"
            )
        before = self.inner_bounds(replace(run, function=self.inner, incoming={}, wrt=()))[OUTPUT]
        sums = before.exact

        @cache
        def sum_error(precision: Precision) -> Tensor:
            return torch.zeros_like(sums) + (before.error(precision) if before.error else 0)

        def output_error(precision: Precision) -> Tensor:
            error = sum_error(precision)
            return error.masked_fill((sums + error <= 0) | (sums - error >= self.ceiling), 0)  # clamped for certain

        @cache
        def gradient_errors(precision: Precision) -> dict[str, Tensor]:
            near = self._near_a_kink(sums, sum_error(precision), precision)
            passes = near | ((sums > 0) & (sums < self.ceiling))
            bounds = self.inner_bounds(replace(run, function=self.inner, incoming={OUTPUT: run.gradient * passes}))
            doubt = self.magnitudes(replace(run, function=self.inner, incoming={OUTPUT: run.gradient * near}))
            return {name: doubt[name] + (error(precision) if (error := bounds[name].error) else 0) for name in run.wrt}

        def gradient_error(name: str, precision: Precision) -> Tensor:
            return gradient_errors(precision)[name]

        gradients = {name: Expected(run.results[name], partial(gradient_error, name)) for name in run.wrt}
        return {OUTPUT: Expected(run.results[OUTPUT], output_error), **gradients}

    def _near_a_kink(self, sums: Tensor, error: Tensor, precision: Precision) -> Tensor:
        """A kernel may decide by its rounded output, so the rounding counts too."""
        exactly_zero = (sums == 0) & (error <= precision.tiny * ALL_ZERO)  # torch blocks the gradient there
        near = (sums.abs() <= error + precision.half_tiny / 2) & ~exactly_zero
        if math.isfinite(self.ceiling):
            near |= (sums - self.ceiling).abs() <= error + precision.half_unit * self.ceiling
        return near
