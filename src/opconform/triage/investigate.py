"""Works through the failures of one kin of operators: shrink one, set aside all that it explains, and go on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from opconform.cases.model import Call, Case
from opconform.results.model import Status
from opconform.specs.features import DTYPE
from opconform.triage.clusters import Cluster, Example, Failure, Rule
from opconform.triage.explain import Explainer
from opconform.triage.isolate import alone, with_history
from opconform.triage.probe import Kind, OutOfTime, Probe
from opconform.triage.shrink import Shrinker, elements, vary

#: After this many failures in a row that do not happen alone, the rest of their operator's are taken to be the same.
UNREPEATABLE_STREAK = 6
OUT_OF_TIME = "the time for shrinking ran out; give more with --shrink-time"
UNREPEATABLE = "it did not fail again in a new process, alone or after the same earlier cases: it depends on luck"


class Investigation:
    def __init__(self, failures: list[Failure], history: Callable[[Failure], list[Call]]) -> None:
        # Plain failures go first: a fault's small errors can pass for a lower precision, and not the reverse.
        self.pending = sorted(
            failures,
            key=lambda each: (
                each.kind.status is Status.IMPRECISE,
                each.call.repeat > 1,
                len(each.case.calls),
                _awkwardness(each.call),
            ),
        )
        self.clusters: list[Cluster] = []
        self._history = history
        self._streak = 0

    def step(self, probe: Probe) -> None:
        """Deals with the first pending failure, and with all that it explains. Raises `OutOfTime`."""
        failure = self.pending[0]
        if twin := next((each for each in self.clusters if each.has_precision_of(failure)), None):
            self._settle(twin.add(twin.example, failure), sweep=True)
            return
        probe.isolated = False
        case = alone(probe, failure.case, failure.result)
        if case and failure.kind.status is Status.IMPRECISE and (wide := vary(case, {DTYPE: "f32"})):
            # The small errors of a plain fault can pass for half precision. Then float32 shows them too.
            case = wide if probe.run(wide).status is Status.WRONG else case
        self._streak = 0 if case else self._streak + 1
        stateful = next((cluster for cluster in self.clusters if cluster.keeps_state), None)
        if case is None and stateful is not None:
            rule = stateful.add(Example(stateful.example.case, stateful.example.result), failure)
            self._settle(rule, sweep=self._streak >= UNREPEATABLE_STREAK)
            return
        case = case or with_history(probe, failure.case, lambda: self._history(failure))
        if case is None:
            example = Example(failure.case, failure.result, notes=[UNREPEATABLE])
            example.explanation.marks.add("luck")
        else:
            example = _study(probe, case)
        related = [cluster for cluster in self.clusters if cluster.accepts(example)]
        cluster = related[0] if related else Cluster(example)
        if not related:
            self.clusters.append(cluster)
        rule = cluster.add(example, failure)
        for other in related[1:]:  # the new example links them
            cluster.absorb(other)
            self.clusters.remove(other)
        self._settle(rule, sweep=example.settled and len(example.case.calls) == 1)

    def _settle(self, rule: Rule, *, sweep: bool) -> None:
        rest, self.pending = self.pending[1:], []
        for failure in rest:
            (rule.members if sweep and rule.covers(failure) else self.pending).append(failure)

    def give_up(self) -> None:
        """Groups what is left by operator and symptom, each group under its simplest case."""
        groups: dict[tuple[str, Kind], list[Failure]] = defaultdict(list)
        for failure in self.pending:
            groups[failure.call.op, failure.kind].append(failure)
        for first, *rest in groups.values():
            example = Example(first.case, first.result, notes=[f"grouped by operator and symptom only: {OUT_OF_TIME}"])
            self.clusters.append(Cluster(example))
            self.clusters[-1].add(example, first).members.extend(rest)
        self.pending = []


def _awkwardness(call: Call) -> tuple[bool, int]:
    """Small cases shrink fastest, but the tiniest often fail by a coincidence of their shapes."""
    return elements(call) < 24, elements(call)


def _study(probe: Probe, start: Case) -> Example:
    first = probe.run(start, fresh=True)
    probe.isolated = len(start.calls) > 1
    while True:
        shrinker, notes = Shrinker(probe, start, Kind.of(first)), []
        try:
            shrinker.run()
        except OutOfTime:
            notes.append(OUT_OF_TIME)
        case, result = shrinker.case, probe.run(shrinker.case, fresh=True)
        if result.status.fails or probe.isolated or notes:
            break
        probe.isolated = True  # the worker's earlier experiments misled it
    if not result.status.fails:
        case, result = start, first
    explainer, settled = Explainer(probe, case, result.status), False
    with suppress(OutOfTime):
        explainer.run()
        settled = True
    return Example(case, result, explainer.found, [] if settled else [OUT_OF_TIME], settled)
