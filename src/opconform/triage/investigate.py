"""Works through like failures of one kin of operators: shrink one, test those that it may explain, and go on."""

from __future__ import annotations

import random
from collections import Counter, deque
from collections.abc import Callable
from copy import copy
from dataclasses import replace

from opconform.cases.model import Call, Case
from opconform.results.harm import error_size
from opconform.results.model import Status
from opconform.triage.clusters import Cluster, Example, Failure, Rule
from opconform.triage.examples import example_in_live_worker, example_in_new_worker, is_confirmed
from opconform.triage.explain import Explanation
from opconform.triage.isolate import call_in_live_worker, call_in_new_worker, with_history
from opconform.triage.membership import belongs, plain_twin
from opconform.triage.probe import Probe
from opconform.triage.shrink import elements
from opconform.triage.ways import Way

#: One turn shrinks one case, and tests this many in each worker.
TESTS_A_TURN = 150
#: Of an operator's imprecise cases, this many are tried in a wider dtype even where no plain fault is known.
TWINS = 8
GIVEN_UP = "nearly every case of this operator fails so, and they were not examined one by one"
UNREPEATABLE = "it did not fail again in a new process, alone or after the same earlier cases: it depends on luck"


class Investigation:
    def __init__(
        self, failures: list[Failure], history: Callable[[Failure], list[Call]], *, given_up: bool = False
    ) -> None:
        """`given_up` says that they are of an operator of which nearly every case hangs or crashes."""
        self._given_up = given_up
        self.hangs = failures[0].kind.status is Status.TIMEOUT
        self.clusters: list[Cluster] = []
        #: The failures that a lower precision accounts for, and no plain fault.
        self.rounding: list[Failure] = []
        #: Those that no example may explain, those that wait to be tested against one that may, and those that may
        #: come from a lower precision.
        self._pending = [each for each in failures if not each.result.lower_precision]
        self._candidates: deque[tuple[Rule, Failure]] = deque()
        doubtful = (each for each in failures if each.result.lower_precision)
        self._doubtful = deque(sorted(doubtful, key=lambda each: (not each.result.precision, _priority(each))))
        self._precisions_seen: set[tuple[str, str | None]] = set()
        self._rules: list[Rule] = []
        self._examples: dict[Case, Example] = {}
        self._twins_tried: Counter[str] = Counter()
        self._history = history

    @property
    def left(self) -> int:
        return len(self._pending) + len(self._candidates) + len(self._doubtful)

    def conclude(self) -> list[Failure]:
        """Returns the failures that are not explained. The judge has already tested the imprecise ones."""
        self.rounding += [each for each in self._doubtful if each.result.precision]
        wrong = [each for each in self._doubtful if not each.result.precision]
        return sorted([*self._pending, *(failure for _, failure in self._candidates), *wrong], key=_priority)

    def step(self, probe: Probe) -> None:
        """One turn. Raises `OutOfTime`, and then loses no failure."""
        self._pending.sort(key=_priority, reverse=True)
        if self._given_up and self._shrink_one_for_all(probe):
            return
        if self._stateful():  # a worker's past would mislead the experiments
            probe.worker.stop()
        while self._pending and not self._explain_last(probe):
            pass
        probe.isolated = False
        for is_member, failure in probe.map(_tested, list(self._candidates), TESTS_A_TURN):
            rule, _ = self._candidates.popleft()
            failure.ruled_out.append(rule)
            if is_member:
                rule.admit(failure)
            else:
                self._place(failure, self._rules)
        while self._doubtful and not (self._pending or self._candidates):
            self._sort_doubtful(probe)

    def _shrink_one_for_all(self, probe: Probe) -> bool:
        """There is no trigger to look for, and each experiment would cost a start."""
        self._given_up, first = False, self._pending[-1]
        if not (case := call_in_live_worker(probe, first.case, first.result)):
            return False
        example = example_in_live_worker(probe, case, {}, explain=False)
        example.notes.append(GIVEN_UP)
        self.clusters.append(Cluster.of(example, self._pending))
        self._pending = []
        return True

    def _place(self, failure: Failure, rules: list[Rule]) -> None:
        rule = next((each for each in rules if each not in failure.ruled_out and each.covers(failure.current)), None)
        if rule is None:
            self._pending.append(failure)
        else:
            self._candidates.append((rule, failure))

    def _sort_doubtful(self, probe: Probe) -> None:
        """A lower precision is the last suspect. For a `wrong` result, the operator must be `imprecise` from it too."""
        failure = self._doubtful[0]
        op, is_wrong = failure.call.op, not failure.result.precision
        is_first = (op, failure.result.lower_precision) not in self._precisions_seen
        self._twins_tried[op] += 1
        if is_wrong or self._twins_tried[op] <= TWINS or any(rule.selects(failure) for rule in self._rules):
            failure.rest = plain_twin(probe, failure)
        is_plain = failure.rest is not None or (is_wrong and is_first)
        admit = self._known_fault_of(probe, failure) if not is_plain and (is_wrong or is_first) else None
        self._doubtful.popleft()
        if admit is not None:
            admit(failure)
        elif is_plain:
            self._place(failure, self._rules)
        else:
            self.rounding.append(failure)
            self._precisions_seen.add((op, failure.result.lower_precision))

    def _known_fault_of(self, probe: Probe, failure: Failure) -> Callable[[Failure], None] | None:
        """What adds it to a fault that it is shown to have. A cure by another dtype shows nothing here."""
        for rule in self._rules:
            is_rival = rule.example.is_specific and rule.kind.tensor == failure.kind.tensor and rule.selects(failure)
            if is_rival and belongs(probe, rule, replace(failure)):
                return rule.admit
        stateful = self._stateful()
        return stateful.add_unconditionally if stateful and _passes_alone(probe, failure) else None

    def _stateful(self) -> Cluster | None:
        return next((cluster for cluster in self.clusters if cluster.keeps_state), None)

    def _explain_last(self, probe: Probe) -> bool:
        """Deals with the last pending failure. Returns whether that took shrinking."""
        failure = self._pending[-1]
        now, way = failure.current, Way(failure.current.result)
        stateful = self._stateful()
        # Shrinking can put in the trigger of a fault that the case was just shown not to have.
        lacked = (rule.example.explanation for rule in failure.ruled_out if failure.presumed is None)
        avoided = [each for each in lacked if not each.fits(now.features)]
        if stateful is None and (quick := self._quick_example(probe, now, avoided)):
            self._add(quick, self._pending.pop())
            return True
        case = None if stateful and _passes_alone(probe, now) else call_in_new_worker(probe, now.case, now.result)
        if stateful is not None and (case is None or case.last.repeat > 1):
            stateful.add_unconditionally(self._pending.pop())
            return False
        case = case or with_history(probe, now.case, way, lambda: self._history(failure))
        if case is None:
            example = Example(failure.case, failure.result, notes=[UNREPEATABLE])
            example.explanation.marks.add("luck")
        else:
            example = example_in_new_worker(probe, case, self._examples, avoided=avoided)
        self._add(example, self._pending.pop())
        return True

    def _quick_example(self, probe: Probe, failure: Failure, avoided: list[Explanation]) -> Example | None:
        """Found in the live worker. Only one that will stand for a finding is confirmed in a new process."""
        if failure.result.attempt is not None or not (case := call_in_live_worker(probe, failure.case, failure.result)):
            return None
        example = example_in_live_worker(probe, case, self._examples, avoided=avoided)
        is_minor = any(cluster.accepts(example) and not cluster.prefers(example) for cluster in self.clusters)
        # A worker in which every call raises has been replaced, unless that is so in a new one too.
        always_raises = example.kind.status is Status.ERROR and example.settled and not example.explanation.needs
        if not (is_minor or always_raises or example.case in self._examples or is_confirmed(probe, example)):
            return None
        self._examples[example.case] = example
        return example

    def _add(self, example: Example, source: Failure) -> None:
        related = [cluster for cluster in self.clusters if cluster.accepts(example)]
        cluster = related[0] if related else Cluster(example)
        if not related:
            self.clusters.append(cluster)
        rule = cluster.add(example, source)
        for other in related[1:]:  # the new example links them
            cluster.absorb(other)
            self.clusters.remove(other)
        if example.settled and not example.keeps_state:
            self._rules.append(rule)
            others, self._pending = self._pending, []
            random.Random(0).shuffle(others)  # so that the first tests meet any other fault among them
            for failure in others:
                self._place(failure, [rule])


def _tested(probe: Probe, candidate: tuple[Rule, Failure]) -> tuple[bool, Failure]:
    """The test changes a copy of the failure, since its answer is lost if the time ends during an earlier one."""
    rule, failure = candidate[0], copy(candidate[1])
    return belongs(probe, rule, failure), failure


def _passes_alone(probe: Probe, failure: Failure) -> bool:
    """In the worker at hand. A crash does not say which call it was, and gets the full search."""
    return failure.result.symptom is not None and Way(failure.result).is_gone(probe.run(Case((failure.call,))))


def _priority(failure: Failure) -> tuple[object, ...]:
    """Gross errors go first, as a slight one may lie under them. The tiniest cases often fail by a coincidence."""
    now = failure.current
    size = sum(error_size(now.result) < limit for limit in (0.05, 1e-3))
    return now.call.repeat > 1, len(now.case.calls), size, elements(now.call) < 24, elements(now.call), now.result.case
