"""The bound of an operator that is a chain of steps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import with_tensors
from opconform.cases.names import incoming_name, is_result, second_name
from opconform.errors import UsageError
from opconform.numerics import formulas  # noqa: F401  (it teaches an Estimate its composite functions)
from opconform.numerics.bounds import undecided
from opconform.numerics.estimate import Estimate, derivatives
from opconform.numerics.evaluation import Evaluation, Tensors, call_with
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.kinds import NOT_FINITE, BoundKind
from opconform.numerics.precision import Precision

#: A formula that is this far from the reference, beyond its own error, computes something else.
_DISAGREEMENT = 2.0**-20


@dataclass(frozen=True)
class Steps(BoundKind):
    """A kernel computes `formula`, each step in float32 or better, and each step's error is carried through the next.

    `formula` takes any of the operator's parameters, and is by default the reference itself. The bound is `slack` times
    the result, for kernels that arrange the steps in another way.
    """

    formula: Callable[..., Any] | None = None
    slack: float = 2.0
    #: Which of the formula's results it bounds, where each result has a bound of its own.
    position: int | None = field(default=None, repr=False)
    uses_matmul = True
    takes_all_results = True

    def with_reference(self, reference: Callable[..., Any]) -> Steps:
        return self if self.formula else replace(self, formula=reference)

    def for_result(self, position: int) -> Steps:
        return replace(self, position=position)

    def bounds(self, run: Evaluation) -> Bounds:
        return self._bounds(run, {}, run.results) if run.is_finite() else undecided(run.results, NOT_FINITE)

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        return self._bounds(run, directions, exact)

    def _bounds(self, run: Evaluation, directions: Tensors, results: Tensors) -> Bounds:
        estimates = cache(partial(self._estimates, run, directions))

        def error(name: str, precision: Precision) -> Tensor:
            estimate, exact = estimates(precision)[name], results[name]
            if estimate.shape != exact.shape or _disagree(estimate, exact):
                raise UsageError(f"{run.operator.name}: the formula of Steps does not give the reference's {name}")
            is_lost = exact.isfinite() & ~estimate.value.isfinite()  # only the formula overflows
            return self.slack * estimate.error.nan_to_num(math.inf, math.inf).masked_fill(is_lost, math.inf)

        return {
            name: Expected(exact, partial(error, name) if exact.is_floating_point() else None)
            for name, exact in results.items()
        }

    def _estimates(self, run: Evaluation, directions: Tensors, precision: Precision) -> dict[str, Estimate]:
        assert self.formula is not None
        inputs = {
            name: Estimate.exact(each, precision, tracked=name in run.wrt)
            for name, each in run.tensors.items()
            if each.is_floating_point()
        }
        returned = call_with(self.formula, with_tensors(run.args, inputs))
        returned = returned if self.position is None else returned[self.position]
        names = [name for name in run.results if is_result(name)]
        found = dict(zip(names, returned if isinstance(returned, (tuple, list)) else (returned,)))
        leaves = {name: inputs[name] for name in run.wrt}
        incoming = {name: Estimate.exact(each, precision, tracked=True) for name, each in run.incoming.items()}
        found |= derivatives([(found[name], each) for name, each in incoming.items()], leaves)
        if directions:
            seeds = [(found[name], Estimate.exact(each, precision)) for name, each in directions.items()]
            leaves |= {incoming_name(name): each for name, each in incoming.items()}
            found |= {second_name(name): each for name, each in derivatives(seeds, leaves).items()}
        return found


def _disagree(estimate: Estimate, exact: Tensor) -> bool:
    allowed = 64 * estimate.error + _DISAGREEMENT * exact.nan_to_num(0, 0, 0).abs().max()
    return bool(torch.any(((estimate.value - exact).abs() > allowed) & estimate.value.isfinite()))
