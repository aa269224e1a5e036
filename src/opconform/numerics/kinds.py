"""The kinds of bound that an operator, built-in or a user's, can simply state."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import with_tensors
from opconform.cases.names import GRADIENT, OUTPUT, differentiated_by
from opconform.errors import UsageError
from opconform.numerics.bounds import error_of_sum, exactly, moved, summed, undecided
from opconform.numerics.compare import largest
from opconform.numerics.evaluation import Evaluation, Tensors, call_with
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision

#: A gradient takes a few more roundings than its function: this many times the ulps, unless they are stated.
GRADIENT_ULPS = 4
NOT_FINITE = "an input is not finite, and the order of the steps decides what comes of it"


class BoundKind:
    #: Whether a device may run it on matrix units, where TF32 applies.
    uses_matmul = False
    #: Whether it bounds several results at once. Otherwise it gets each in turn, as the only output.
    takes_all_results = False
    #: Whether it says itself what may come of NaN and infinity among the inputs.
    judges_non_finite = True

    def with_reference(self, reference: Callable[..., Any]) -> BoundKind:
        """The kind as it applies to an operator with this reference."""
        return self

    def for_result(self, position: int) -> BoundKind:
        """The kind as it applies to one of several results alone."""
        return self

    def bounds(self, run: Evaluation) -> Bounds:
        """For each of `run.results`."""
        raise NotImplementedError

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """For the second derivatives `exact`, on finite data."""
        return undecided(exact, "the operator's bound says nothing of second derivatives")


@dataclass(frozen=True)
class Exact(BoundKind):
    """Each output is a copy of an input, or a constant. A gradient is the sum of its copies' gradients."""

    def bounds(self, run: Evaluation) -> Bounds:
        return moved(run)

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        return exactly(exact)


@dataclass(frozen=True)
class SumOfTerms(BoundKind):
    """Each output is a sum of at most `terms` products, added in any order in float32 or better and rounded once.

    `terms` is a number, or a function of any of the operator's parameters. The size of each sum is the reference on
    absolute values; a reference that subtracts needs a `magnitude`, which is the same function with every sign a plus.
    """

    terms: int | Callable[..., int]
    magnitude: Callable[..., Any] | None = None
    uses_matmul = True

    def __post_init__(self) -> None:
        if not callable(self.terms) and not (isinstance(self.terms, int) and self.terms >= 1):
            raise UsageError(f"SumOfTerms takes a whole number from 1, or a function; not {self.terms!r}")

    def bounds(self, run: Evaluation) -> Bounds:
        if not run.is_finite():
            return undecided(run.results, NOT_FINITE)
        run.magnitudes = self.magnitudes(run)
        for name, exact in run.results.items():
            if (exact.abs() > run.magnitudes[name] * (1 + 2**-20)).any():
                raise UsageError("the reference is no plain sum of products; give SumOfTerms a magnitude=")
        gradients = {name: summed(run, name, self._gradient_terms(run, name)) for name in run.wrt}
        return {OUTPUT: summed(run, OUTPUT, self._terms(run)), **gradients}

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """They are sums of products too: one such sum for each direction, and each may be rounded."""
        sizes = {name: each.abs() for name, each in directions.items()}
        magnitudes = cache(lambda: self._on(run, torch.abs).second_derivatives(sizes))

        def expected(name: str) -> Expected:
            def error(p: Precision) -> Tensor:
                tensor, magnitude = differentiated_by(name), magnitudes()[name].abs()
                terms = self._terms(run) if tensor == GRADIENT else self._gradient_terms(run, tensor)
                return error_of_sum(p, terms * len(run.wrt), magnitude, exact[name]) + 2 * p.half_unit * magnitude

            return Expected(exact[name], error)

        return {name: expected(name) for name in exact}

    def magnitudes(self, run: Evaluation) -> Tensors:
        """The size of each result's sum."""
        return {name: each.abs() for name, each in self._on(run, torch.abs).results.items()}

    def _terms(self, run: Evaluation) -> int:
        return max(int(call_with(self.terms, run.args) if callable(self.terms) else self.terms), 1)

    def _on(self, run: Evaluation, change: Callable[[Tensor], Tensor]) -> Evaluation:
        if (magnitude := self.magnitude) is None:
            return run.on(change)
        return run.on(change, function=lambda args: {OUTPUT: call_with(magnitude, args)})

    def _gradient_terms(self, run: Evaluation, name: str) -> int:
        """Measured: how many outputs the most used element goes into, or how many products if that is more."""
        ones = self._on(run, torch.ones_like)
        uses = ones.results[name].abs().flatten()
        if not uses.numel():
            return 1
        nudged = ones.tensors[name].flatten().clone()
        nudged[uses.argmax()] = 2
        args = with_tensors(ones.args, {name: nudged.view(ones.tensors[name].shape)})
        reached = int((replace(ones, args=args, wrt=()).results[OUTPUT] != ones.results[OUTPUT]).sum())
        # Large coefficients inflate the uses, but no gradient has more terms than all the outputs together.
        return max(reached, min(math.ceil(uses.max().item()), reached * self._terms(run)), 1)


@dataclass(frozen=True)
class Ulps(BoundKind):
    """Each output is within `ulps` units in the last place of its dtype; `half` of them in float16 and bfloat16.

    An output smaller than `floor` gets the ulps of `floor`, for formulas that cancel near zero. Derivatives nearly
    always cancel somewhere, so a gradient gets `gradient` times as many ulps, of its largest element.
    """

    ulps: float
    half: float | None = None
    floor: float = 0.0
    gradient: float = GRADIENT_ULPS

    def __post_init__(self) -> None:
        for name, least in (("ulps", 0.5), ("half", 0.5), ("floor", 0), ("gradient", 1)):
            value = getattr(self, name)
            if (name, value) != ("half", None) and not (isinstance(value, (int, float)) and least <= value < math.inf):
                raise UsageError(f"Ulps: {name} must be a number from {least}, not {value!r}")

    def bounds(self, run: Evaluation) -> Bounds:
        output = run.results[OUTPUT]
        bounds = {OUTPUT: self._within(output, output.abs().clamp(min=self.floor), 1)}
        for name in run.wrt:
            slope = min(largest(output) / (largest(run.tensors[name]) or 1), 1)
            bounds[name] = self._derivative(run, run.results[name], largest(run.gradient) * slope, self.gradient)
        return bounds

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        size = max(map(largest, directions.values())) * max(largest(run.results[name]) for name in run.wrt)
        return {name: self._derivative(run, each, size, self.gradient**2) for name, each in exact.items()}

    def _derivative(self, run: Evaluation, exact: Tensor, least_size: float, factor: float) -> Expected:
        size = max(largest(exact), least_size, self.floor)
        shared_by = max(
            run.results[OUTPUT].numel() / max(exact.numel(), 1), 1
        )  # a broadcast tensor's gradient is a sum
        return self._within(exact, torch.full_like(exact, size), factor * shared_by**0.5)

    def _within(self, exact: Tensor, size: Tensor, factor: float) -> Expected:
        def error(precision: Precision) -> Tensor:
            ulps = self.ulps * factor
            if precision.half_unit:  # the comparison adds the half ulp of the last rounding
                beyond = ((self.half or self.ulps) * factor - 0.5) * _ulp(size, precision.dtype)
                bound = beyond + ulps * _ulp(size, torch.float32)
            else:  # in float64 the reference errs as much as the kernel
                bound = ulps * _ulp(size, precision.dtype) * (2 if precision.dtype == torch.float64 else 1)
            return bound.where(exact.isfinite(), 0)

        return Expected(exact, error)


def _ulp(size: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    mantissa, _ = torch.frexp(normal := size.clamp(min=info.smallest_normal))
    return normal / (2 * mantissa) * info.eps
