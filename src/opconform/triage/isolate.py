"""Finds what it takes to make a failure happen again in a new process: one call, many runs, or earlier calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from opconform.cases.model import Call, Case
from opconform.declaration.calls import replace_call
from opconform.declaration.cost import call_cost
from opconform.language.lines import MAX_SEQUENCE
from opconform.results.model import Result
from opconform.triage.probe import Probe
from opconform.triage.ways import Way

#: Runs in which a race should show: as many as this much work allows, within these limits.
RACE_WORK, FEWEST_RUNS, MOST_RUNS = 20_000_000, 8, 200


def call_in_live_worker(probe: Probe, case: Case, result: Result) -> Case | None:
    """A single call that fails in this way in the worker as it is. That costs no start, but may owe to its past."""
    singles = (Case((replace_call(call, repeat=1),)) for call in result.suspects(case))
    return next((each for each in singles if Way(result).persists(probe.run(each))), None)


def call_in_new_worker(probe: Probe, case: Case, result: Result) -> Case | None:
    """A single call that fails in this way in a new process, if need be over many runs."""
    calls = result.suspects(case)
    once = [replace_call(call, repeat=1) for call in calls]
    runs = (min(max(RACE_WORK // call_cost(call).work, FEWEST_RUNS), MOST_RUNS) for call in calls)
    often = [replace_call(call, repeat=max(count, call.repeat)) for call, count in zip(calls, runs) if not call.rejects]
    for call in (*once, *often):
        probe.check_time()
        if Way(result).persists(probe.run(Case((call,)), fresh=True)):
            return Case((call,))
    return None


def with_history(probe: Probe, case: Case, way: Way, history: Callable[[], list[Call]]) -> Case | None:
    """The fewest calls that fail in order, from the case's own and those that its worker had run."""

    def failing(calls: Sequence[Call]) -> list[Call] | None:
        probe.check_time()
        sequence = Case(tuple(calls))
        result = probe.run(sequence, fresh=True)
        return list(result.calls_run(sequence)) if way.persists(result) else None

    calls = failing(case.calls)
    earlier, length = ([] if calls else history()), 1
    while calls is None and length < 4 * len(earlier):
        calls, length = failing([*earlier[-length:], *case.calls]), length * 4
    if calls is None:
        return None
    chunk = len(calls) // 2
    while chunk:
        start = 0
        while start + chunk < len(calls):
            if shorter := failing(calls[:start] + calls[start + chunk :]):
                calls = shorter
            else:
                start += chunk
        chunk //= 2
    return Case(tuple(calls)) if len(calls) <= MAX_SEQUENCE else None
