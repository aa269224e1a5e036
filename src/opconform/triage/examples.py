"""From one failing case to a small example, and what that needs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from opconform.cases.model import Case
from opconform.results.model import Result
from opconform.triage.clusters import Example
from opconform.triage.explain import Explainer, Explanation
from opconform.triage.probe import OutOfTime, Probe
from opconform.triage.shrink import Shrinker
from opconform.triage.ways import Way

OUT_OF_TIME = "the time for shrinking ran out; give more with --shrink-time"


def example_in_live_worker(
    probe: Probe, start: Case, known: dict[Case, Example], *, explain: bool = True, avoided: Sequence[Explanation] = ()
) -> Example:
    """Shrinks and explains a case in the live worker, in which it fails. `known` has the examples, by their cases."""
    first = probe.run(start)
    shrinker, in_time = _shrink(probe, start, Way(first), avoided)
    if shrinker.case in known:
        return known[shrinker.case]
    return _example(probe, shrinker.case, shrinker.result or first, explain=explain, in_time=in_time)


def is_confirmed(probe: Probe, example: Example) -> bool:
    """Whether it fails in a new process too."""
    return Way(example.result).persists(probe.run(example.case, fresh=True))


def example_in_new_worker(
    probe: Probe, start: Case, known: dict[Case, Example], *, explain: bool = True, avoided: Sequence[Explanation] = ()
) -> Example:
    """The same for a case that fails in a new process, where a worker's past may matter. It adds to `known`."""
    first = probe.run(start, fresh=True)
    way, probe.isolated = Way(first), len(start.calls) > 1
    while True:
        shrinker, in_time = _shrink(probe, start, way, avoided)
        if shrinker.case in known:
            return known[shrinker.case]
        case, result = shrinker.case, probe.run(shrinker.case, fresh=True)
        if way.persists(result) or probe.isolated or not in_time:
            break
        probe.isolated = True  # the worker's earlier experiments misled it
    if not way.persists(result):
        case, result = start, first
    known[case] = _example(probe, case, result, explain=explain, in_time=in_time)
    return known[case]


def _shrink(probe: Probe, start: Case, way: Way, avoided: Sequence[Explanation]) -> tuple[Shrinker, bool]:
    fits = [each.fits for each in avoided]
    shrinker = Shrinker(probe, start, way, fits)
    try:
        probe.prepare(lambda stand_in: Shrinker(stand_in, start, way, fits).run())
        shrinker.run()
    except OutOfTime:
        return shrinker, False
    return shrinker, True


def _example(probe: Probe, case: Case, result: Result, *, explain: bool, in_time: bool) -> Example:
    explainer, settled = Explainer(probe, case, result), False
    with suppress(OutOfTime):
        if explain:
            probe.prepare(lambda stand_in: Explainer(stand_in, case, result).run())
            explainer.run()
        settled = in_time
    return Example(case, result, explainer.found, [] if settled else [OUT_OF_TIME], settled)
