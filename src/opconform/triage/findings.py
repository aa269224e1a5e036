"""From a run's failures to its findings, within a time budget."""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from opconform.cases.model import Call, Case, short_hash
from opconform.declaration.features import extents
from opconform.declaration.registry import get_operator
from opconform.engine.messages import RequestFailed
from opconform.engine.process import ProcessLost
from opconform.engine.runner import Runner
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable, CaseError
from opconform.language import parse_case
from opconform.results.findings import Finding, harm_order
from opconform.results.folder import REPRO, ResultsFolder
from opconform.results.harm import Harm
from opconform.results.model import Result, Status
from opconform.triage.clusters import Cluster, Failure
from opconform.triage.crew import Crew, Member
from opconform.triage.examples import example_in_live_worker, example_in_new_worker, is_confirmed
from opconform.triage.grouping import (
    across_operators,
    by_precision,
    finding_of,
    is_of_one_kin,
    not_explained,
    with_gradients,
)
from opconform.triage.investigate import Investigation
from opconform.triage.isolate import call_in_live_worker, call_in_new_worker
from opconform.triage.probe import Deadline, Item, OutOfTime, Probe
from opconform.triage.requests import InspectErrors, TryScript, WriteScripts
from opconform.triage.shrink import vary
from opconform.triage.ways import Way

#: Pictures and scripts may take this share of the budget again.
FINISHING_SHARE = 0.5
#: While shrinking a hang, a kernel gets this many times what the slowest passing case took, and at least this long.
HANG_FACTOR, HANG_SECONDS = 10, 0.5
#: A crash's script may hang on the heap that it corrupts. It gets the rest of the budget, and at least this long.
CRASH_SCRIPT_SECONDS = 20
#: Waiting for workers to start may take this many times the budget, on top of it.
STARTS_FACTOR = 10
HISTORY = 4096
#: What the irrelevant extents grow to, for a picture that shows where the errors lie.
ROOMY = {"batch": 2, "channels": 3, "height": 6, "width": 8, "output height": 6, "output width": 8}


class Triage:
    def __init__(self, folder: ResultsFolder, runner: Runner, settings: CheckSettings, seconds: float) -> None:
        self.folder, self.runner, self.settings, self.seconds = folder, runner, settings, seconds
        self.deadline = Deadline(time.monotonic() + seconds, STARTS_FACTOR * seconds)
        self._crew = Crew(runner.workers(), self.deadline, settings.timeout)
        self._hang_timeout = settings.timeout
        self._results: Callable[[], Iterator[Result]] = folder.results
        self._writing = threading.Lock()

    def run(
        self,
        progress: Callable[[int, int], None],
        failures: Sequence[Result] | None = None,
        shrunk: Sequence[Cluster] = (),
    ) -> list[Finding]:
        """Worst first. `progress` gets how many failures are explained, and of how many.

        `failures` stand in for the folder's results. The clusters in `shrunk` only need a script and a picture.
        """
        if failures is not None:
            self._results = lambda: iter(failures)
        investigations = self._investigations()
        total = sum(each.left for each in investigations)

        def tick() -> None:
            progress(total - sum(each.left for each in investigations), total)

        self._in_threads(self._investigate, investigations, tick)
        left = not_explained(failure for each in investigations for failure in each.conclude())
        clusters = across_operators(cluster for each in investigations for cluster in with_gradients(each.clusters))
        rounding = by_precision(failure for each in investigations for failure in each.rounding)
        least_left = min((probe.seconds_left() for probe in self._crew.members), default=0)
        self.deadline.end += max(FINISHING_SHARE * self.seconds - least_left, 0)
        self._in_threads(self._shrink_example, rounding, tick)
        found = [
            (each, finding_of(each, explained=each not in left)) for each in (*shrunk, *clusters, *rounding, *left)
        ]
        found.sort(key=lambda pair: harm_order(pair[1]))
        for _, finding in self._in_threads(
            self._illustrate, sorted(found, key=lambda pair: not pair[1].explained), tick
        ):
            finding.notes += ["there was no time left for a script"] * (finding.repro is None)
        return [finding for _, finding in found]

    def _in_threads(
        self, work: Callable[[Probe, Item], bool], items: list[Item], tick: Callable[[], None]
    ) -> list[Item]:
        """An item goes to the back of the queue for as long as `work` returns True. Returns the unfinished ones."""
        queue, spent = deque(items), set()

        def serve(probe: Member) -> None:
            while item := _take(queue):
                try:
                    probe.check_time()
                    if work(probe, item):
                        queue.append(item)
                except (OutOfTime, BackendUnavailable) as error:
                    queue.appendleft(item)
                    spent.add(probe)
                    if isinstance(error, BackendUnavailable):
                        self._crew.dismiss(probe)
                    break
            self._crew.release(probe)

        # A worker is started only if there is work for it. One that the device refuses leaves its item to the others.
        while probes := self._crew.engage(lambda each: each not in spent, len(queue)):
            with ThreadPoolExecutor(len(probes)) as threads:
                futures = [threads.submit(serve, probe) for probe in probes]
                try:
                    while wait(futures, timeout=0.2).not_done:
                        tick()
                except KeyboardInterrupt:
                    self.deadline.cancelled = True
                    raise
                for future in futures:
                    future.result()
        return list(queue)

    def _investigations(self) -> list[Investigation]:
        by_kin: dict[tuple[Harm, str, bool], list[Failure]] = defaultdict(list)
        slowest, given_up = 0.0, self.folder.info().given_up
        for result in self._results():
            slowest = max(slowest, result.device_seconds or 0)
            if result.fails_run:
                with suppress(CaseError):  # two long sequences together can pass the limits of a line
                    failure = Failure(result, parse_case(result.case))
                    # Precision goes with wrong results, since a plain fault's small errors can pass for it.
                    harm = Harm.WRONG_RESULT if Harm.of(result) is Harm.PRECISION else Harm.of(result)
                    is_given_up = result.op in given_up and harm in (Harm.CRASH, Harm.HANG)
                    by_kin[harm, result.op if is_given_up else get_operator(failure.call.op).kin, is_given_up].append(
                        failure
                    )
        self._hang_timeout = min(self.settings.timeout, max(HANG_FACTOR * slowest, HANG_SECONDS))
        return [Investigation(by_kin[key], self._history, given_up=key[2]) for key in sorted(by_kin)]

    def _history(self, failure: Failure) -> list[Call]:
        """What the failure's worker had run before it."""
        earlier: deque[str] = deque(maxlen=HISTORY)
        for result in self._results():
            if result.worker == failure.result.worker:
                if result.case == failure.result.case:
                    break
                earlier.append(result.case)
        return [call for case in earlier for call in parse_case(case).calls]

    def _investigate(self, probe: Probe, investigation: Investigation) -> bool:
        """One turn, so that one operator's many faults do not use up the others' time."""
        probe.begin(self._hang_timeout if investigation.hangs else self.settings.timeout)
        investigation.step(probe)
        return bool(investigation.left)

    def _shrink_example(self, probe: Probe, cluster: Cluster) -> bool:
        """What one operator's example needs says nothing of the others' cases, and is then left out."""
        probe.begin(self.settings.timeout)
        start, explain = cluster.example, is_of_one_kin(cluster)
        case = call_in_live_worker(probe, start.case, start.result)
        if case and is_confirmed(probe, example := example_in_live_worker(probe, case, {}, explain=explain)):
            cluster.example = example
        elif case := call_in_new_worker(probe, start.case, start.result):
            cluster.example = example_in_new_worker(probe, case, {}, explain=explain)
        return False

    def _illustrate(self, probe: Probe, found: tuple[Cluster, Finding]) -> bool:
        cluster, finding = found
        probe.begin(self.settings.timeout)
        probe.isolated = cluster.keeps_state or len(cluster.example.case.calls) > 1
        if finding.repro is None:
            self._write_script(probe, cluster.example.case, finding)
        if finding.result.worst is not None:
            _add_picture(probe, cluster, finding)
        return False

    def _write_script(self, probe: Probe, case: Case, finding: Finding) -> None:
        result = finding.result
        timeout = self._hang_timeout if result.status is Status.TIMEOUT else self.settings.timeout
        sources = probe.ask(WriteScripts(case, result, timeout), case, result) or []
        # A script that ends its process, or needs one without a past, cannot be tried in a live worker.
        needs_process = probe.isolated or result.status in (Status.CRASH, Status.TIMEOUT)
        trials = [_fails_in_a_new_process] if needs_process else [_fails_in_the_live_worker, _fails_in_a_new_process]
        for shows_fault, source in itertools.product(trials, sources):
            if shows_fault(probe, source, case, result):
                finding.repro = f"{REPRO}/{case.last.op}_{short_hash(case.id)}.py"
                with self._writing, self.folder.replacing(finding.repro) as file:
                    file.write(self.runner.localise(source))
                return
        finding.notes.append("no stand-alone script showed the fault when it was tried")


def _fails_in_the_live_worker(probe: Probe, source: str, case: Case, result: Result) -> bool:
    return _is_its_failure(probe.ask(TryScript(source), case, result), result)


def _fails_in_a_new_process(probe: Probe, source: str, case: Case, result: Result) -> bool:
    seconds = max(round(probe.seconds_left()), CRASH_SCRIPT_SECONDS) if result.status is Status.CRASH else 0
    try:
        outcome = probe.worker.ask_without_backend(TryScript(source, seconds))
    except ProcessLost as lost:
        return result.status is Status.TIMEOUT and lost.exit_code == 1
    except RequestFailed:
        return False
    return _is_its_failure(outcome, result)


def _is_its_failure(outcome: object, result: Result) -> bool:
    if result.status is Status.ERROR:
        if not isinstance(outcome, str) or not outcome.startswith("raised "):
            return False
        # A backend may wrap its runtime's exception, which a script meets bare.
        return outcome.removeprefix("raised ") in result.message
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
    if roomy is not None and Way(finding.result).is_kept(probe.run(roomy)):
        case = roomy
    if inspection := probe.ask(InspectErrors(case), case, finding.result):
        where, finding.looks, finding.picture = inspection
        finding.where = where and (where if case == cluster.example.case else f"{where}, in {case}")
