"""One run of `opconform watch`: the program, the judging of its calls, findings and reports."""

from __future__ import annotations

import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

from opconform.engine.fork_server import warm_up
from opconform.engine.machine import describe_exit
from opconform.engine.pool import WorkerPool
from opconform.errors import INTERRUPTED, UsageError
from opconform.program import Program
from opconform.reports.layers import layer_name
from opconform.reports.terminal import make_console, print_watch_report
from opconform.reports.text import printable
from opconform.results.baseline import Baseline
from opconform.results.findings import Finding
from opconform.results.model import Result, Status
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary
from opconform.runs.baseline import LiveBaseline
from opconform.runs.config import Config, parse_duration
from opconform.runs.progress import Meter
from opconform.runs.run import Run
from opconform.watching.calls import Spool
from opconform.watching.failed_calls import FailedCalls
from opconform.watching.judging import Judged, Judges
from opconform.watching.messages import Began, DeviceInUse, Ended, Forgotten, MayGoOn, NotJudged
from opconform.watching.process import ProgramProcess
from opconform.watching.selection import Wanted

TICK, PROGRESS_SECONDS = 0.05, 10.0
#: A program that dies of one of these is taken to have been killed by the kernel that it was in.
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


class WatchRun(Run):
    """With `replays` the configured backend is given the program's calls. Otherwise their own results are judged."""

    def __init__(self, config: Config, warn: Callable[[str], None], *, replays: bool) -> None:
        warm_up(backward=True)
        super().__init__(config, warn)
        if self.baseline is not None:
            raise UsageError("the baseline must be a backend here, since stored results are of other values")
        self.console, self._replays = make_console(stderr=True), replays
        self.settings = replace(self.settings, repeat=1)
        self._summary, self._devices, self._shown = Summary(), list[DeviceInUse](), time.monotonic()
        self._info: RunInfo
        self._failed: FailedCalls
        self._append: Callable[[Result], None]

    def watch(self, program: Program, wanted: Wanted) -> int:
        """Returns the exit status: the program's own unless that is 0, and then the verdict's."""
        with ExitStack() as stack:
            pool = stack.enter_context(closing(self._pool(self.config.backend)))
            self._info = info = replace(self._start(pool, ""), program=program.target)
            baseline = None
            if isinstance(self.baseline, LiveBaseline):
                baseline = stack.enter_context(closing(self._pool(self.baseline.name)))
            stack.enter_context(self.folder.locked())
            self.folder.start(info)
            spool = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix="opconform-", ignore_cleanup_errors=True))
            )
            self._failed = FailedCalls(self.folder, self.settings, spool)
            options = {"spool": str(spool), "wanted": asdict(wanted), "files": self.settings.operator_files}
            process = ProgramProcess(program, {**options, "keeps_results": not self._replays})
            findings, is_interrupted = [], False
            try:
                with closing(Judges(pool, baseline, replays=self._replays)) as judges, self.folder.journal() as append:
                    self._append = append
                    self._follow(process, judges, Spool(spool))
                    self._finish_judging(judges)
                if self._summary.failures and self.config.shrink and not process.stopped_by:
                    self._save_counts(info, self._summary)
                    findings = self._findings(pool)
            except KeyboardInterrupt:
                is_interrupted, self._summary = True, Summary(self.folder.results())
            self._save(info, self._summary, findings)
        print_watch_report(self.console, info, self._summary, findings, self.folder.path)
        if status := process.status or -(process.stopped_by or 0):
            return status if status > 0 else 128 - status
        return INTERRUPTED if is_interrupted else self._summary.verdict(info)[0]

    def _follow(self, process: ProgramProcess, judges: Judges, spool: Spool) -> None:
        """Until the program has ended. Trouble of ours leaves it running."""
        with process.taking_signals():
            try:
                is_waiting = False
                while (messages := process.receive(0 if is_waiting else TICK)) is not None:
                    for message in messages:
                        is_waiting |= isinstance(message, MayGoOn)
                        self._take(message, judges, spool)
                    self._store_finished(judges, TICK if is_waiting and judges.is_behind else 0)
                    if is_waiting and not judges.is_behind:
                        process.let_go_on()
                        is_waiting = False
                    process.pass_on_signals()
                    self._show_progress(judges)
            except UsageError as error:
                self._warn(f"the program runs on unwatched: {error}")
                raise
            finally:
                process.stop_listening()
                process.wait()
        self._note_the_end(process, judges, spool)

    def _take(self, message: object, judges: Judges, spool: Spool) -> None:
        info = self._info
        if isinstance(message, (Began, Ended, Forgotten)):
            if call := spool.take(message):
                judges.submit(call)
                info.planned += 1
        elif isinstance(message, NotJudged):
            info.uncovered, info.not_judged = message
        elif isinstance(message, DeviceInUse) and not self._replays:
            self._devices = sorted([*self._devices, message], key=lambda each: each.backend == "cpu")
            info.backend, info.simulated = self._devices[0].backend, any(each.simulated for each in self._devices)
            info.device = f"the program's own calls on {', '.join(each.description for each in self._devices)}"
            info.switches = {}  # those are the worker's, and the program sets its own

    def _note_the_end(self, process: ProgramProcess, judges: Judges, spool: Spool) -> None:
        status = process.status or 0
        if status or process.stopped_by:
            how = describe_exit(status).replace("the process", "the program")
            self._info.program_end = "the program was interrupted" if process.stopped_by else how
        if -status in _FAULTS and spool.under_way and not self._replays:
            while len(judges):
                self._store_finished(judges, TICK)
            *_, call = spool.under_way.values()
            self._info.planned += 1
            self._store(Judged(call, Result.of(call.case, Status.CRASH, describe_exit(status)), None))

    def _finish_judging(self, judges: Judges) -> None:
        with Meter("judging", self._info.planned) as meter:
            while len(judges):
                self._store_finished(judges, TICK)
                meter.show(self._summary.total, self._progress())
        self._info.complete = True

    def _store_finished(self, judges: Judges, seconds: float) -> None:
        for judged in judges.finished(seconds):
            self._store(judged)

    def _store(self, judged: Judged) -> None:
        call, result, theirs = judged
        if self.baseline and theirs:
            obstacle = Baseline(self.baseline.name, self.baseline.info, [theirs]).mark(result, self._info)
            if obstacle:
                self._info.not_compared[obstacle] = self._info.not_compared.get(obstacle, 0) + 1
        result = call.located(result)
        if self.expectations is not None:
            self.expectations.mark(result)
        self._append(result)
        self._summary.add(result)
        if result.fails_run and self.config.shrink:
            self._failed.add(call, result)

    def _progress(self) -> str:
        failures = self._summary.layers.failures() if self._summary.failures else []
        first = f", first in {layer_name(failures[0])}" if failures else ""
        return printable(f"{self._summary.total:,} calls judged, {self._summary.failures:,} failed{first}")

    def _show_progress(self, judges: Judges) -> None:
        """In whole lines, since the program is writing to the same terminal."""
        if len(judges) and time.monotonic() - self._shown > PROGRESS_SECONDS:
            self._shown = time.monotonic()
            print(f"opconform: {self._progress()}; {len(judges):,} waiting", file=sys.stderr, flush=True)

    def _findings(self, pool: WorkerPool) -> list[Finding]:
        seconds, began = parse_duration(self.config.shrink_time), time.monotonic()
        with ExitStack() as stack, Meter("shrinking", seconds) as meter:
            try:
                if not self._replays and self._failed.backend != self.config.backend:
                    pool.release()
                    self._info.backend = self._failed.backend
                    pool = stack.enter_context(self._pool(self._failed.backend))
                    pool.start()
                return self._failed.findings(pool, seconds, lambda: meter.show(time.monotonic() - began, "failures"))
            except UsageError as error:
                self._warn(f"the failures were not shrunk: {error}")
                return []
