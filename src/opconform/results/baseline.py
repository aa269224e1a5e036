"""Tells a backend's own failures from those that it shares with another, such as torch's CPU kernels or a GPU."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable

from opconform.declaration.registry import OPERATORS
from opconform.errors import UsageError
from opconform.results.error_text import cause
from opconform.results.metrics import Metrics
from opconform.results.model import OF_VALUES, Result, Status, Symptom, Worst
from opconform.results.run_info import RunInfo

#: An error is of like size up to this many times the baseline's, and down to this share of it.
LARGER, SMALLER = 3, 1 / 30
#: So few wrong elements more are a matter of luck.
FEW_ELEMENTS = 8
#: From this error up nothing is left of the right value. A kernel that reads stale memory gives another on each run.
GARBAGE = 0.9


def is_shared(ours: Result, theirs: Result) -> bool:
    """Whether two results of one case fail in the same way, with errors of like size."""
    if not (ours.status.fails and theirs.status.fails and ours.call == theirs.call):
        return False
    if ours.symptom in OF_VALUES and theirs.symptom in OF_VALUES:
        # Earlier releases stored no `error`, and named only the first of the wrong tensors.
        wrong = {ours.tensor} if theirs.error is None else _tensors(ours)
        return wrong <= _tensors(theirs) and _is_of_like_size(ours, theirs)
    if (ours.status, ours.symptom, ours.tensor) != (theirs.status, theirs.symptom, theirs.tensor):
        return False
    if ours.status is Status.ERROR:
        return cause(ours.message) == cause(theirs.message)
    return ours.symptom not in (Symptom.SHAPE, Symptom.DTYPE) or ours.message == theirs.message


def _tensors(result: Result) -> set[str | None]:
    return {result.tensor, *(result.also or ())}


def _is_of_like_size(ours: Result, theirs: Result) -> bool:
    by_element = theirs.error is None  # earlier releases stored only the worst element
    error, limit = (
        each.worst.relative_error if by_element and each.worst else each.relative_error for each in (ours, theirs)
    )
    if ours.status is theirs.status is Status.IMPRECISE:
        return error <= LARGER * limit
    same_elements = ours.tensor == theirs.tensor and math.isclose(ours.wrong or 0, theirs.wrong or 0, rel_tol=0.01)
    if same_elements and min(error, limit) >= GARBAGE:
        return True
    if ours.tensor != theirs.tensor or not SMALLER * limit <= error <= LARGER * limit:
        return False
    # A relative error stops growing near 1, and is that of the worst result only.
    spreads = ours.symptom is theirs.symptom and (ours.wrong or 0) > LARGER * (theirs.wrong or 0) + FEW_ELEMENTS
    return not spreads and _distance(ours.worst) <= LARGER * _distance(theirs.worst)


def _distance(worst: Worst | None) -> float:
    distance = abs(worst.got - worst.expected) / (worst.bound or 1) if worst else 0
    return math.inf if math.isnan(distance) else distance


class Baseline:
    """Another backend's results. `name` is what the user called it."""

    def __init__(self, name: str, info: RunInfo, results: Iterable[Result] = ()) -> None:
        self.name, self.info = name, info
        self._checked: set[str] = set()
        self._failures: dict[str, Result] = {}
        self._crashing_kins: set[str] = set()
        self._metrics: dict[str, dict[str, Metrics]] = {}
        #: Cases on which the backend under test crashes only at times.
        self.unsteady: set[str] = set()
        self.add(results)

    def add(self, results: Iterable[Result]) -> None:
        for result in results:
            if result.status.checked:
                self._checked.add(result.case)
            if result.status.fails:
                self._failures[result.case] = result
            if result.metrics:
                self._metrics[result.case] = result.metrics
            if result.status is Status.CRASH:
                self._crashing_kins.add(kin_of(result))

    @property
    def is_empty(self) -> bool:
        return not self._checked

    def catch_up(self, results: Callable[[], Iterable[Result]]) -> None:
        """Get what it lacks to be compared with a run. Stored results can get nothing."""

    def excuses(self, result: Result, ours: RunInfo) -> bool:
        """Whether a failure will be inherited, as far as that can be told while the run is under way."""
        return self.obstacle(ours, result.op) is None and self.shares(result)

    def close(self) -> None:
        """Stop whatever `excuses` started."""

    def require_a_shared_case(self, cases: Iterable[str]) -> None:
        if self._checked.isdisjoint(cases):
            raise UsageError(f"the baseline {self.name} checked none of this run's cases; run it on the same targets")

    def obstacle(self, ours: RunInfo, op: str | None = None) -> str | None:
        """What keeps its results from being compared with those of a run: all of them, or an operator's."""
        theirs = self.info
        if theirs.seed != ours.seed:
            return f"it ran with seed {theirs.seed}, and this run with seed {ours.seed}"
        if _rule(theirs) != _rule(ours):
            return f"it was judged with {_rule(theirs)}, and this run with {_rule(ours)}"
        if op is not None and _allowed(theirs, op) != _allowed(ours, op):
            return f"it allowed {_allowed(theirs, op)}, and this run allows {_allowed(ours, op)}"
        return None

    def mark(self, result: Result, ours: RunInfo) -> str | None:
        """Sets `inherited` and `baseline_metrics`. For a failure that cannot be compared, it returns why."""
        result.inherited = False
        is_same_data = self.info.seed == ours.seed
        result.baseline_metrics = self._metrics.get(result.case) if result.metrics and is_same_data else None
        if not result.status.fails:
            return None
        if obstacle := self.obstacle(ours, result.op):
            return obstacle
        result.inherited = self.shares(result)
        return None if result.inherited or result.case in self._checked else "it did not check the same cases"

    def is_by_luck(self, result: Result) -> bool:
        return result.is_stray_crash or result.case in self.unsteady

    def shares(self, result: Result) -> bool:
        if self.is_by_luck(result):  # a corrupted heap brings down another case on each run
            return kin_of(result) in self._crashing_kins
        return result.case in self._failures and is_shared(result, self._failures[result.case])


def kin_of(result: Result) -> str:
    return OPERATORS[result.op].kin if result.op in OPERATORS else result.op


def _rule(info: RunInfo) -> str:
    options = dict(itertools.pairwise(info.rerun_options))
    limits = [f" {name} {options[name]}" for name in ("--prec", "--prec16") if name in options and info.check == "rtol"]
    return f"--check {info.check}{''.join(limits)}"


def _allowed(info: RunInfo, op: str) -> str:
    kinds = {kind for kind, _, only in (each.partition(":") for each in info.allow) if only in ("", op)}
    return ", ".join(sorted(kinds)) or "no lower precision"
