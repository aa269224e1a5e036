"""The kinds of bound that a user can state for an operator."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from opconform.custom.signature import call_with
from opconform.errors import UsageError
from opconform.numerics.compare import largest
from opconform.numerics.expected import Expected
from opconform.numerics.precision import HALVES, Precision
from opconform.ops.base import OUTPUT, Evaluation, Expectations, Op, summed, undecided
from opconform.ops.invoke import Kernel

#: A gradient takes a few more roundings than its function: this many times the ulps, unless they are stated.
GRADIENT_ULPS = 4


class BoundKind:
    #: Whether a device may run it on matrix units, where TF32 applies.
    uses_matmul = False

    def expectations(self, run: Evaluation) -> Expectations:
        raise NotImplementedError


@dataclass(frozen=True)
class Exact(BoundKind):
    """Each output is a copy of an input, or a constant. A gradient is the sum of its copies' gradients."""

    def expectations(self, run: Evaluation) -> Expectations:
        def error(name: str, precision: Precision) -> Tensor:
            assert run.gradient is not None
            counts, magnitude = (run.changed(each)[name].abs() for each in (run.gradient**0, run.gradient.abs()))
            return precision.scatter_error(counts, magnitude, run.results[name])

        gradients = {name: Expected(run.results[name], partial(error, name)) for name in run.wrt}
        return {OUTPUT: Expected(run.results[OUTPUT]), **gradients}


@dataclass(frozen=True)
class SumOfTerms(BoundKind):
    """Each output is a sum of at most `terms` products, added in any order in float32 or better and rounded once.

    `terms` is a number, or a function of any of the operator's parameters. The size of each sum is the reference on
    absolute values; a reference that subtracts needs a `magnitude`, which is the same function with every sign a plus.
    """

    terms: int | Callable[..., int]
    magnitude: Kernel | None = None
    uses_matmul = True

    def __post_init__(self) -> None:
        if not callable(self.terms) and not (isinstance(self.terms, int) and self.terms >= 1):
            raise UsageError(f"SumOfTerms takes a whole number from 1, or a function; not {self.terms!r}")

    def expectations(self, run: Evaluation) -> Expectations:
        if not is_finite(run):
            return undecided(run, "an input is not finite, and the order of addition decides what comes of it")
        run.magnitudes = self.magnitudes(run, run.gradient)
        for name, exact in run.results.items():
            if (exact.abs() > run.magnitudes[name] * (1 + 2**-20)).any():
                raise UsageError("the reference is no plain sum of products; give SumOfTerms a magnitude=")
        terms = max(int(call_with(self.terms, run.args) if callable(self.terms) else self.terms), 1)
        gradients = {name: summed(run, name, self._gradient_terms(run, name)) for name in run.wrt}
        return {OUTPUT: summed(run, OUTPUT, terms), **gradients}

    def magnitudes(self, run: Evaluation, gradient: Tensor | None) -> dict[str, Tensor]:
        """The size of each result's sum, for this incoming gradient."""
        return {name: each.abs() for name, each in self._on(run, torch.abs, gradient).results.items()}

    def _on(self, run: Evaluation, change: Callable[[Tensor], Tensor], gradient: Tensor | None) -> Evaluation:
        op = run.op if self.magnitude is None else FunctionOp(run.op, self.magnitude)
        args = {name: change(value) if _is_float(value) else value for name, value in run.args.items()}
        return Evaluation(op, args, None if gradient is None else change(gradient), run.wrt, run.dtype)

    def _gradient_terms(self, run: Evaluation, name: str) -> int:
        """Measured: how many outputs the most used element goes into, or how many products if that is more."""
        ones = self._on(run, torch.ones_like, run.gradient)
        uses = ones.results[name].abs().flatten()
        nudged = ones.args[name].flatten().clone()
        nudged[uses.argmax()] = 2
        reached = ones.op.reference({**ones.args, name: nudged.view(ones.args[name].shape)}) != ones.results[OUTPUT]
        # Large coefficients inflate the uses, but no gradient has more terms than all the outputs together.
        terms = call_with(self.terms, run.args) if callable(self.terms) else self.terms
        return max(int(reached.sum()), min(math.ceil(uses.max().item()), int(reached.sum()) * int(terms)), 1)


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

    def expectations(self, run: Evaluation) -> Expectations:
        output = run.results[OUTPUT]
        expectations = {OUTPUT: self._within(output, output.abs().clamp(min=self.floor), 1)}
        for name in run.wrt:
            assert run.gradient is not None
            exact, leaf = run.results[name], run.args[name]
            slope = min(largest(output) / (largest(leaf) or 1), 1)
            size = max(largest(exact), largest(run.gradient) * slope, self.floor)
            shared_by = max(output.numel() / max(leaf.numel(), 1), 1)  # a broadcast tensor's gradient is a sum
            expectations[name] = self._within(exact, torch.full_like(exact, size), self.gradient * shared_by**0.5)
        return expectations

    def _within(self, exact: Tensor, size: Tensor, factor: float) -> Expected:
        def error(precision: Precision) -> Tensor:
            ulps = self.ulps * factor
            if precision.dtype in HALVES:  # the comparison adds the half ulp of the last rounding
                beyond = ((self.half or self.ulps) * factor - 0.5) * _ulp(size, precision.dtype)
                bound = beyond + ulps * _ulp(size, torch.float32)
            else:  # in float64 the reference errs as much as the kernel
                bound = ulps * _ulp(size, precision.dtype) * (2 if precision.dtype == torch.float64 else 1)
            return bound.where(exact.isfinite(), 0)

        return Expected(exact, error)


class FunctionOp(Op):
    """Another operator's signature, with this function as the reference."""

    def __init__(self, like: Op, function: Kernel) -> None:
        super().__init__(like.spec)
        self.reference = partial(call_with, function)  # type: ignore[method-assign]


def is_finite(run: Evaluation) -> bool:
    return all(value.isfinite().all() for value in (*run.args.values(), run.gradient) if isinstance(value, Tensor))


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _ulp(size: Tensor, dtype: torch.dtype) -> Tensor:
    info = torch.finfo(dtype)
    mantissa, _ = torch.frexp(normal := size.clamp(min=info.smallest_normal))
    return normal / (2 * mantissa) * info.eps
