"""From a run's failures to its findings, within a time budget."""

from __future__ import annotations

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from opconform.cases.model import Call, Case, short_hash
from opconform.engine.child import Lost
from opconform.engine.messages import Errand
from opconform.engine.runner import Runner
from opconform.engine.settings import Settings
from opconform.errors import BackendUnavailable, CaseError
from opconform.language import parse_case
from opconform.results.findings import Finding, harm_order
from opconform.results.folder import REPRO, ResultsFolder
from opconform.results.harm import Harm
from opconform.results.model import Result, Status
from opconform.specs import get_spec
from opconform.specs.features import extents
from opconform.triage.clusters import Cluster, Failure
from opconform.triage.grouping import (
    across_operators,
    by_precision,
    finding_of,
    is_of_one_kin,
    not_explained,
    with_gradients,
)
from opconform.triage.investigate import Investigation, study
from opconform.triage.isolate import alone
from opconform.triage.probe import Deadline, OutOfTime, Probe
from opconform.triage.shrink import vary
from opconform.triage.ways import Way

#: Pictures and scripts may take this share of the budget again.
FINISHING_SHARE = 0.5
#: While shrinking a hang, a kernel gets this many times what the slowest passing case took, and at least this long.
HANG_FACTOR, HANG_SECONDS = 10, 0.5
#: A crash's script may hang on the heap that it corrupts. It gets the rest of the budget, and at least this long.
CRASH_SCRIPT_SECONDS = 20
HISTORY = 4096
#: What the irrelevant extents grow to, for a picture that shows where the errors lie.
ROOMY = {"batch": 2, "channels": 3, "height": 6, "width": 8, "output height": 6, "output width": 8}

Item = TypeVar("Item")


class Triage:
    def __init__(self, folder: ResultsFolder, runner: Runner, settings: Settings, seconds: float) -> None:
        self.folder, self.runner, self.settings, self.seconds = folder, runner, settings, seconds
        self.deadline = Deadline(time.monotonic() + seconds)
        self._hang_settings = settings
        self._writing = threading.Lock()

    def run(self, progress: Callable[[int, int], None]) -> list[Finding]:
        """Worst first. `progress` gets how many failures are explained, and of how many."""
        investigations = self._investigations()
        total = sum(each.left for each in investigations)
        queue = deque(investigations)
        self._in_threads(
            lambda job: self._investigate(queue, job),
            lambda: progress(total - sum(each.left for each in investigations), total),
        )
        left = not_explained(failure for each in investigations for failure in each.conclude())
        clusters = across_operators(cluster for each in investigations for cluster in with_gradients(each.clusters))
        rounding = by_precision(failure for each in investigations for failure in each.rounding)
        self.deadline.end = max(self.deadline.end, time.monotonic() + FINISHING_SHARE * self.seconds)
        unshrunk = deque(rounding)
        self._in_threads(lambda job: self._shrink_examples(unshrunk, job), lambda: progress(total, total))
        found = [(each, finding_of(each, explained=each not in left)) for each in (*clusters, *rounding, *left)]
        found.sort(key=lambda pair: harm_order(pair[1]))
        unfinished = deque(sorted(found, key=lambda pair: not pair[1].explained))
        self._in_threads(lambda job: self._illustrate(unfinished, job), lambda: progress(total, total))
        return [finding for _, finding in found]

    def _in_threads(self, work: Callable[[int], None], tick: Callable[[], None]) -> None:
        with ThreadPoolExecutor(self.runner.jobs) as threads:
            futures = [threads.submit(work, job) for job in range(self.runner.jobs)]
            try:
                while wait(futures, timeout=0.2).not_done:
                    tick()
            except KeyboardInterrupt:
                self.deadline.cancelled = True
                raise
            for future in futures:
                future.result()

    def _investigations(self) -> list[Investigation]:
        by_kin: dict[tuple[Harm, str], list[Failure]] = defaultdict(list)
        slowest = 0.0
        for result in self.folder.results():
            slowest = max(slowest, result.device_seconds or 0)
            if result.fails_run:
                with suppress(CaseError):  # two long sequences together can pass the limits of a line
                    failure = Failure(result, parse_case(result.case))
                    # Precision goes with wrong results, since a plain fault's small errors can pass for it.
                    harm = Harm.WRONG_RESULT if Harm.of(result) is Harm.PRECISION else Harm.of(result)
                    by_kin[harm, get_spec(failure.call.op).kin].append(failure)
        patience = min(self.settings.timeout, max(HANG_FACTOR * slowest, HANG_SECONDS))
        self._hang_settings = replace(self.settings, timeout=patience)
        return [Investigation(by_kin[key], self._history) for key in sorted(by_kin)]

    def _history(self, failure: Failure) -> list[Call]:
        """What the failure's worker had run before it."""
        earlier: deque[str] = deque(maxlen=HISTORY)
        for result in self.folder.results():
            if result.worker == failure.result.worker:
                if result.case == failure.result.case:
                    break
                earlier.append(result.case)
        return [call for case in earlier for call in parse_case(case).calls]

    def _probe(self, job: int, *, hangs: bool = False) -> Probe:
        settings = self._hang_settings if hangs else self.settings
        return Probe(partial(self.runner.open_worker, job, settings), self.deadline)

    def _investigate(self, queue: deque[Investigation], job: int) -> None:
        """In turns, so that one operator's many faults do not use up the others' time."""
        with suppress(OutOfTime, BackendUnavailable):
            while investigation := _take(queue):
                with closing(self._probe(job, hangs=investigation.hangs)) as probe:
                    investigation.step(probe)
                if investigation.left:
                    queue.append(investigation)

    def _shrink_examples(self, queue: deque[Cluster], job: int) -> None:
        """What one operator's example needs says nothing of the others' cases, and is then left out."""
        with suppress(OutOfTime, BackendUnavailable):
            while cluster := _take(queue):
                with closing(self._probe(job)) as probe:
                    if case := alone(probe, cluster.example.case, cluster.example.result):
                        cluster.example = study(probe, case, {}, explain=is_of_one_kin(cluster))

    def _illustrate(self, queue: deque[tuple[Cluster, Finding]], job: int) -> None:
        while item := _take(queue):
            cluster, finding = item
            try:
                self.deadline.check()
                with closing(self._probe(job, hangs=finding.result.status is Status.TIMEOUT)) as probe:
                    self._write_script(probe, job, cluster.example.case, finding)
                    if finding.result.worst is not None:
                        _add_picture(probe, cluster, finding)
            except (OutOfTime, BackendUnavailable):
                finding.notes += ["there was no time left for a script"] * (finding.repro is None)

    def _write_script(self, probe: Probe, job: int, case: Case, finding: Finding) -> None:
        for source in probe.errand("opconform.triage.repro:scripts", case, finding.result) or ():
            if self._shows_fault(source, job, finding.result):
                finding.repro = f"{REPRO}/{case.last.op}_{short_hash(case.id)}.py"
                with self._writing, self.folder.replacing(finding.repro) as file:
                    file.write(self.runner.localise(source))
                return
        finding.notes.append("no stand-alone script showed the fault when it was tried")

    def _shows_fault(self, source: str, job: int, result: Result) -> bool:
        left = max(round(self.deadline.end - time.monotonic()), CRASH_SCRIPT_SECONDS)
        seconds = left if result.status is Status.CRASH else 0
        with closing(self.runner.open_worker(job, self.settings, bare=True)) as worker:
            try:
                outcome = worker.ask(Errand("opconform.triage.repro:try_script", (source, seconds)))
            except Lost as lost:
                return result.status is Status.TIMEOUT and "exited with status 1" in str(lost)
        if result.status is Status.ERROR:
            return isinstance(outcome, str) and outcome.removeprefix("raised ") in (result.reason or "")
        return outcome == "failed"


def _take(queue: deque[Item]) -> Item | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def _add_picture(probe: Probe, cluster: Cluster, finding: Finding) -> None:
    case, sizes = cluster.example.case, extents(cluster.example.case.last)
    growth = {name: max(ROOMY.get(name, 1), sizes[name]) for name in cluster.example.explanation.free}
    roomy = vary(case, growth)
    if roomy is not None and Way(finding.result).is_kept(probe.run(roomy, fresh=True)):
        case = roomy
    if inspection := probe.errand("opconform.triage.looks:inspect", case):
        where, finding.looks, finding.picture = inspection
        finding.where = where and (where if case == cluster.example.case else f"{where}, in {case}")
