"""The building blocks of bounds: results that are copies, results that are sums, and results that nothing decides."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Bound, Precision


def exactly(results: Tensors) -> Bounds:
    return {name: Expected(result) for name, result in results.items()}


def undecided(results: Tensors, reason: str) -> Bounds:
    """Agreeing with the reference passes. Anything else is undecided."""

    def near(result: Tensor) -> Expected:
        if not result.is_floating_point():
            return Expected(result, undecided=reason)
        return Expected(result, lambda p: 16 * p.unit * result.nan_to_num(0, 0, 0).abs().max(), undecided=reason)

    return {name: near(result) for name, result in results.items()}


def summed(run: Evaluation, name: str, terms: int) -> Expected:
    """A result whose elements are sums of at most `terms` products."""
    exact = run.results[name]
    return Expected(
        exact,
        lambda p: error_of_sum(p, terms, run.magnitudes[name].abs(), exact),
        typical=lambda p: p.typical_error(terms, run.magnitudes[name].abs(), exact),
    )


def error_of_sum(precision: Precision, terms: int, magnitude: Tensor, exact: Tensor) -> Tensor:
    """`Precision.sum_error`, unless the sum may overflow before it is divided."""
    error, undivided = precision.sum_error(terms, magnitude, exact), magnitude * terms
    return precision.unless_overflow(precision.unless_half_overflow(error, undivided), undivided)


def moved(run: Evaluation) -> Bounds:
    """Results are copies of inputs, and so an input's gradient is the sum of its copies' gradients."""

    def error(name: str, precision: Precision) -> Tensor:
        counts, magnitude = (run.changed(each)[name].abs() for each in (run.gradient**0, run.gradient.abs()))
        return precision.scatter_error(counts, magnitude, run.results[name])

    return exactly(run.results) | {name: Expected(run.results[name], partial(error, name)) for name in run.wrt}


def added_up(exact: Tensor, parts: Sequence[Expected]) -> Expected:
    """A result that a kernel may build by adding `parts`, each rounded, and perhaps a term that is exact."""
    if reason := next((part.undecided for part in parts if part.undecided), None):
        return undecided({"": exact}, reason)[""]

    def error(precision: Precision) -> Bound:
        sizes = sum((part.exact.abs() for part in parts), exact.abs())
        inherited = sum((part.error(precision) for part in parts if part.error), torch.zeros_like(exact))
        rounding = (precision.unit + precision.half_unit) * (sizes + inherited) + precision.half_tiny
        return inherited + (len(parts) + 1) * rounding

    return Expected(exact, error if parts else None)
