"""The reference of an operator whose bounds are of stated kinds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opconform.cases.model import Arguments
from opconform.cases.names import GRADIENT, OUTPUT, incoming_name, is_result, second_name
from opconform.declaration.operator import Operator
from opconform.errors import UsageError
from opconform.numerics.bounds import added_up
from opconform.numerics.evaluation import Evaluation, Tensors, call_with
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.kinds import BoundKind
from opconform.operators.invoke import Kernel
from opconform.operators.reference import Reference


class Bounded(Reference):
    """`bound` is one kind for all results, or one for each. Results that are not floating point must be exact.

    `function` takes the place of torch's as the reference. It gets those of the arguments that it names.
    """

    is_linear = False

    def __init__(self, operator: Operator, bound: BoundKind | Sequence[BoundKind], function: Kernel | None = None):
        super().__init__(operator)
        kinds = [bound] if isinstance(bound, BoundKind) else list(bound)
        self.kinds = [kind.with_reference(function or self._by_keywords) for kind in kinds]
        if operator.is_declared and len(kinds) not in (1, len(operator.results)):
            raise UsageError(f"{operator.name} has {len(kinds)} bounds; give one for all its results, or one for each")
        self._function = function
        self.uses_matmul = any(kind.uses_matmul for kind in kinds)
        self.judges_non_finite = all(kind.judges_non_finite for kind in kinds)

    def compute(self, args: Arguments) -> Any:
        return super().compute(args) if self._function is None else call_with(self._function, args)

    def _by_keywords(self, **args: Any) -> Any:
        return self.compute(args)

    def _kinds_by_result(self, run: Evaluation) -> dict[str, BoundKind] | None:
        """For the floating-point results. None where the first kind takes the run as it is."""
        names = [name for name in run.results if is_result(name)]
        is_joint = len(self.kinds) == 1 and self.kinds[0].takes_all_results
        if is_joint or (names == [OUTPUT] and run.results[OUTPUT].is_floating_point()):
            return None
        if 1 < len(self.kinds) < len(names):
            raise UsageError(f"{self.operator.name} has {len(names)} results, but {len(self.kinds)} bounds")
        declared = [name for name in self.operator.results if name in names or self.operator.results[name].when]
        order = declared if set(names) <= set(declared) else names
        kinds = dict(zip(order, self.kinds * len(order)))
        return {
            name: kinds[name].for_result(at) for at, name in enumerate(names) if run.results[name].is_floating_point()
        }

    def bounds(self, run: Evaluation) -> Bounds:
        if (kinds := self._kinds_by_result(run)) is None:
            return self.kinds[0].bounds(run)
        parts = {name: kind.bounds(run.only(name)) for name, kind in kinds.items()}
        bounds = {name: parts[name][OUTPUT] if name in parts else Expected(each) for name, each in run.results.items()}
        return bounds | {name: _total(run.results[name], name, list(parts.values())) for name in run.wrt}

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        if (kinds := self._kinds_by_result(run)) is None:
            return self.kinds[0].second_bounds(run, directions, exact)
        parts = {}
        for name in run.incoming:
            alone = run.only(name)
            parts[name] = kinds[name].second_bounds(alone, directions, alone.second_derivatives(directions))
        bounds = {second_name(incoming_name(name)): each[second_name(GRADIENT)] for name, each in parts.items()}
        return bounds | {name: _total(exact[name], name, list(parts.values())) for name in map(second_name, run.wrt)}


def _total(exact: Any, name: str, parts: list[Bounds]) -> Expected:
    """A derivative is the sum of what each result contributes to it."""
    terms = [each[name] for each in parts if name in each]
    return terms[0] if len(terms) == 1 else added_up(exact, terms)
