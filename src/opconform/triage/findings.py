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
from opconform.results.findings import Finding
from opconform.results.folder import REPRO, ResultsFolder
from opconform.results.model import OUTPUT, Result, Status, result_label
from opconform.specs import get_spec
from opconform.specs.features import extents
from opconform.triage.clusters import Cluster, Failure
from opconform.triage.investigate import Investigation
from opconform.triage.probe import Deadline, Kind, OutOfTime, Probe
from opconform.triage.shrink import vary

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
        """`progress` gets how many failures are explained, and of how many."""
        investigations = self._investigations()
        total = sum(len(each.pending) for each in investigations)
        queue = deque(investigations)
        self._in_threads(
            lambda job: self._investigate(queue, job),
            lambda: progress(total - sum(len(each.pending) for each in investigations), total),
        )
        for investigation in investigations:
            investigation.give_up()
        clusters = [cluster for each in investigations for cluster in each.clusters]
        clusters.sort(key=lambda each: (each.example.result.status is Status.IMPRECISE, -len(each.members)))
        findings = [_finding(cluster) for cluster in clusters]
        self.deadline.end = max(self.deadline.end, time.monotonic() + FINISHING_SHARE * self.seconds)
        unfinished = deque(zip(clusters, findings))
        self._in_threads(lambda job: self._illustrate(unfinished, job), lambda: progress(total, total))
        return findings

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
        by_kin: dict[tuple[str, bool], list[Failure]] = defaultdict(list)
        slowest = 0.0
        for result in self.folder.results():
            slowest = max(slowest, result.device_seconds or 0)
            if result.fails_run:
                with suppress(CaseError):  # two long sequences together can pass the limits of a line
                    failure = Failure(result, parse_case(result.case))
                    by_kin[get_spec(failure.call.op).kin, result.status is Status.TIMEOUT].append(failure)
        patience = min(self.settings.timeout, max(HANG_FACTOR * slowest, HANG_SECONDS))
        self._hang_settings = replace(self.settings, timeout=patience)
        return [
            Investigation(failures, self._history)
            for _, failures in sorted(by_kin.items(), key=lambda each: each[0][::-1])
        ]

    def _history(self, failure: Failure) -> list[Call]:
        """What the failure's worker had run before it."""
        earlier: deque[str] = deque(maxlen=HISTORY)
        for result in self.folder.results():
            if result.worker == failure.result.worker:
                if result.case == failure.result.case:
                    break
                earlier.append(result.case)
        return [call for case in earlier for call in parse_case(case).calls]

    def _probe(self, job: int, result: Result) -> Probe:
        settings = self._hang_settings if result.status is Status.TIMEOUT else self.settings
        return Probe(partial(self.runner.open_worker, job, settings), self.deadline)

    def _investigate(self, queue: deque[Investigation], job: int) -> None:
        """In turns, so that one operator's many faults do not use up the others' time."""
        with suppress(OutOfTime, BackendUnavailable):
            while investigation := _take(queue):
                with closing(self._probe(job, investigation.pending[0].result)) as probe:
                    investigation.step(probe)
                if investigation.pending:
                    queue.append(investigation)

    def _illustrate(self, queue: deque[tuple[Cluster, Finding]], job: int) -> None:
        while item := _take(queue):
            cluster, finding = item
            try:
                self.deadline.check()
                with closing(self._probe(job, finding.result)) as probe:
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
    if roomy is not None and Kind.of(probe.run(roomy, fresh=True)) == Kind.of(finding.result):
        case = roomy
    if inspection := probe.errand("opconform.triage.looks:inspect", case):
        where, finding.looks, finding.picture = inspection
        finding.where = where and (where if case == cluster.example.case else f"{where}, in {case}")


def _finding(cluster: Cluster) -> Finding:
    example, members = cluster.example, cluster.members
    explanation, result = example.explanation, example.result
    ops = sorted({member.call.op for member in members})
    what = (result.reason or "").split("\n")[0].split("; its last")[0]
    if result.worst is not None:
        precision = what.partition("; ")[2]
        what = f"{result.status} {result_label(result.tensor or OUTPUT)}" + f", {precision}" * bool(precision)
    summary = f"{', '.join(ops)}: {what[:200]}" + f"; needs {'; '.join(explanation.needs)}" * bool(explanation.needs)
    patterns = {repr(pattern): pattern for pattern in (rule.pattern() for rule in cluster.rules)}
    return Finding(
        case=example.case.id,
        result=result,
        cases=len(members),
        summary=summary,
        needs=explanation.needs,
        irrelevant=explanation.irrelevant,
        notes=[*example.notes, *[f"the cases are of {', '.join(ops)}"] * (len(ops) > 1)],
        patterns=list(patterns.values()) if example.settled or cluster.keeps_state else [],
        members=[member.result.case for member in members],
    )
