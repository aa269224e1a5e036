"""One run from start to end: backend, results folder, cases, findings, reports."""

from __future__ import annotations

import math
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from opconform.backends.names import kernels_path
from opconform.backends.sources import fingerprint
from opconform.engine.cutoff import Cutoff
from opconform.engine.fork_server import warm_up
from opconform.engine.messages import Task
from opconform.engine.pool import WorkerPool
from opconform.engine.resolve import resolve_backends
from opconform.engine.runner import Runner
from opconform.engine.settings import CheckSettings
from opconform.errors import INTERRUPTED, UsageError
from opconform.expectations.file import Expectations
from opconform.reports.terminal import make_console, print_header, print_report
from opconform.reports.write import write_reports
from opconform.results.baseline import Baseline
from opconform.results.findings import Finding
from opconform.results.folder import ResultsFolder
from opconform.results.model import Result, Status
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary
from opconform.runs.baseline import LiveBaseline, stored_baseline, unsteady_crashes
from opconform.runs.config import Config, parse_duration
from opconform.runs.plan import Plan
from opconform.runs.progress import Meter
from opconform.runs.schedule import Limits, Schedule
from opconform.suites.targets import GENERATED, SUITES, load_target, modules_in, uncovered_by

#: In a run of more cases than this, their number alone exposes a race, and each call runs once by default.
MANY_CASES = 5000


def make_plan(config: Config, *, refuse_oversized: bool) -> Plan:
    plan, selection = Plan(), config.selection()
    for target in config.targets:
        if target in GENERATED:
            plan.add_suite(target, selection)
        else:
            plan.add(load_target(target, selection), refuse_oversized=refuse_oversized and target not in SUITES)
    return plan


def with_repeats_for(plan: Plan, config: Config, settings: CheckSettings) -> CheckSettings:
    return replace(settings, repeat=1) if config.repeat is None and len(plan) > MANY_CASES else settings


class Run:
    """Checks one backend into one results folder, with local workers or on the cluster of a Dask `scheduler`."""

    def __init__(self, config: Config, warn: Callable[[str], None], scheduler: str | None = None) -> None:
        self.config, self.scheduler, self._warn = config, scheduler, warn
        self.began = time.monotonic()
        self.folder = ResultsFolder(config.out, warn)
        self.folder.check_writable()
        if scheduler is None:  # so that torch loads while the cases are read
            warm_up(backward=any(target in (*GENERATED, "fuzz") for target in config.targets))
        self.settings = config.settings()
        self.expectations = Expectations(config.expect, warn) if config.expect else None
        self.baseline = None if config.baseline is None else stored_baseline(config.baseline, warn)
        if self.baseline and Path(self.baseline.name).expanduser().resolve() == config.out.resolve():
            raise UsageError(f"{config.out} is the baseline, and this run would replace it; give --out another folder")
        self.console = make_console()
        self._modules = modules_in(config.targets)

    def run_plan(self, plan: Plan, limits: Limits, *, shard: tuple[int, int] | None, resume: bool) -> int:
        """Returns the exit status."""
        if not len(plan):
            filters = " that --op and --dtype select" if self.config.op or self.config.dtype else ""
            raise UsageError(f"nothing to check: {', '.join(self.config.targets)} has no case{filters}")
        self.settings = with_repeats_for(plan, self.config, self.settings)
        if shard:
            plan.keep_shard(*shard)
        if self.baseline and len(plan):
            self.baseline.require_a_shared_case(plan.ids())
        if limits.elements and len(plan) and plan.fewest_elements() > limits.elements:
            raise UsageError(f"nothing to check: every case has a tensor larger than --max-elements {limits.elements}")
        with closing(self._runner(self.config.backend)) as runner:
            info = self._start(runner, plan.fingerprint)
            info.planned, info.shard = len(plan), list(shard) if shard else None
            with self.folder.locked():
                resumes = resume and self.folder.has_run()
                spared = self.folder.info().given_up if resumes else []
                summary = self._resume(info, plan) if resumes else self._begin(info)
                schedule = Schedule(
                    plan, limits, lambda result: bool(self.baseline and self.baseline.excuses(result, info))
                )
                total, began = summary.total + len(plan), time.monotonic()

                def finished() -> Iterator[str]:
                    return (result.case for result in self.folder.results())

                def results() -> Iterator[Result]:
                    yield from schedule.results(runner, finished, spared)
                    schedule.conclude(info, finished, summary.coverage)

                def progress() -> float:
                    return max(summary.total / max(total, 1), (time.monotonic() - began) / (limits.seconds or math.inf))

                return self._run(runner, results(), info, summary, progress)

    def run_stream(self, tasks: Iterable[Task], seconds: float) -> int:
        """Runs cases from an endless source for some time."""
        with closing(self._runner(self.config.backend)) as runner:
            info = self._start(runner, "")
            with self.folder.locked():
                summary, cutoff = self._begin(info), Cutoff(seconds, interrupts=False)

                def results() -> Iterator[Result]:
                    for result in runner.run(tasks, cutoff):
                        info.planned += 1
                        yield result
                    info.complete = True

                return self._run(runner, results(), info, summary, lambda: 1 - cutoff.seconds_left() / seconds)

    def _runner(self, backend: str) -> Runner:
        if self.scheduler is not None:
            from opconform.cluster.runner import ClusterRunner

            return ClusterRunner(self.scheduler, backend, self.settings, self._warn)
        return self._pool(backend)

    def _pool(self, backend: str) -> WorkerPool:
        backends, notes = resolve_backends(backend, self.settings)
        for note in notes:
            self._warn(note)
        return WorkerPool(backends, self.settings, self.config.jobs, self._warn)

    def _start(self, runner: Runner, cases: str) -> RunInfo:
        if (name := self.config.baseline) and self.baseline is None:
            self.baseline = LiveBaseline(name, partial(self._runner, name), self._describe)
        info = replace(self._describe(runner, cases), baseline=name or "")
        if self.baseline and (obstacle := self.baseline.obstacle(info)):
            self._warn(f"no failure can be compared with the baseline {name}: {obstacle}")
        if self.baseline and info.standards and not self.baseline.info.standards:
            self._warn(f"metrics.csv will have no ratios: the baseline {name} ran without --metrics")
        return info

    def _describe(self, runner: Runner, cases: str = "") -> RunInfo:
        devices = runner.start()
        first, settings = devices[0], self.settings
        files = [*filter(None, map(kernels_path, runner.backends)), *settings.operator_paths()]
        fingerprints = {"cases": cases, "kernels": " ".join(map(fingerprint, files))}
        return RunInfo(
            backend=",".join(runner.backends),
            device=", ".join(dict.fromkeys(each.device for each in devices)),
            simulated=any(each.simulated for each in devices),
            versions=first.versions,
            switches=first.switches,
            seed=settings.seed,
            check=settings.check,
            allow=sorted({*settings.allow.texts(), *first.declared}),
            command=shlex.join([Path(sys.argv[0]).stem.replace("__main__", "opconform"), *sys.argv[1:]]),
            rerun_options=settings.options(),
            targets=self.config.targets,
            uncovered=uncovered_by(self.config.targets),
            standards=settings.standards,
            fingerprints={name: digest for name, digest in fingerprints.items() if digest},
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        )

    def _mark(self, result: Result) -> Result:
        result.known, result.inherited = None, False
        if layers := self._modules.get(result.origin or ""):
            result.module = layers[0]
        if self.expectations is not None:
            self.expectations.mark(result)
        return result

    def _begin(self, info: RunInfo) -> Summary:
        self.folder.start(info)
        return Summary()

    def _resume(self, info: RunInfo, plan: Plan) -> Summary:
        earlier = self.folder.info()
        changes = earlier.differences(info)
        if earlier.shard != info.shard:
            changes.append("shard")
        if changes:
            raise UsageError(
                f"cannot resume {self.folder.path}: its run had another {', '.join(changes)}. "
                "Restore that, or drop --resume to start over"
            )
        self.folder.repair(self._mark)
        self.folder.clear_derived()
        self.folder.write_info(info)
        plan.drop(result.case for result in self.folder.results())
        info.started, self.began = earlier.started, self.began - earlier.seconds
        summary = Summary(self.folder.results())
        self.console.print(f"Resuming: {summary.total:,} cases are done, and {len(plan):,} are left.")
        return summary

    def _run(
        self, runner: Runner, results: Iterator[Result], info: RunInfo, summary: Summary, progress: Callable[[], float]
    ) -> int:
        """`results` completes `info` when it ends. `progress` gives the share that is done."""
        print_header(self.console, info)
        findings: list[Finding] = []
        interrupted, stopped = False, None
        try:
            with self.folder.journal() as append, Meter("checking", 1) as meter:
                for result in results:
                    append(self._mark(result))
                    summary.add(result)
                    if meter.is_due():
                        meter.show(progress(), f"{summary.total:,} cases, {summary.failures:,} failed")
            if self.baseline and summary.checked:
                # If the comparison is interrupted, the run must be saved as one that has no verdict yet.
                complete, left_out = info.complete, info.left_out
                info.complete, info.left_out = False, {}
                summary = self._compare(runner, self.baseline, info)
                info.complete, info.left_out = complete, left_out
            if self.expectations is not None:
                self.expectations.conclude(info, summary)
            if summary.failures and self.config.shrink:
                self._save_counts(info, summary)
                findings = self._triage(runner)
                self._name_layers(findings)
        except KeyboardInterrupt:
            interrupted = True
            summary = Summary(self.folder.results())  # it may have come between the journal and the count
        except UsageError as error:
            stopped = error
        finally:
            runner.release()
            if self.baseline:
                self.baseline.close()
        try:
            self._save(info, summary, findings)
        except UsageError as error:
            raise stopped or error from None
        if stopped:
            raise stopped
        print_report(self.console, info, summary, findings, self.folder.path)
        if interrupted:
            self.console.print("Interrupted. The results so far are saved; add --resume to go on.")
        return INTERRUPTED if interrupted else summary.verdict(info)[0]

    def _compare(self, runner: Runner, baseline: Baseline, info: RunInfo) -> Summary:
        baseline.close()
        if isinstance(baseline, LiveBaseline):  # it may need the same device
            runner.release()
        baseline.catch_up(self.folder.results)
        crashes = (each for each in self.folder.results() if each.status is Status.CRASH and not each.is_stray_crash)
        baseline.unsteady = unsteady_crashes(runner, (each for each in crashes if not baseline.shares(each)))
        if baseline.unsteady:
            runner.release()
            baseline.catch_up(self.folder.results)
        baseline.require_a_shared_case(result.case for result in self.folder.results())

        def marked(result: Result) -> Result:
            if obstacle := baseline.mark(result, info):
                info.not_compared[obstacle] = info.not_compared.get(obstacle, 0) + 1
            return result

        self.folder.repair(marked)
        return Summary(self.folder.results())

    def _triage(self, runner: Runner) -> list[Finding]:
        from opconform.triage.findings import Triage

        seconds, began = parse_duration(self.config.shrink_time), time.monotonic()
        note = (
            f"Shrinking the failures for up to {seconds:g} s, not counting the time that workers take to start; "
            "--shrink-time changes that, and --no-shrink skips it."
        )
        print(note, file=sys.stderr)
        triage = Triage(self.folder, runner, self.settings, seconds)
        with Meter("shrinking", seconds) as meter:
            return triage.run(
                lambda done, total: meter.show(time.monotonic() - began, f"{done:,} of {total:,} explained")
            )

    def _name_layers(self, findings: list[Finding]) -> None:
        """For the cases of captured files, whose lines are in the order in which they first ran."""
        if not self._modules:
            return
        origins = {each.case: each.origin for each in self.folder.results() if each.module and each.status.fails}
        for finding in findings:
            lines = set(map(origins.get, finding.members))
            layers = (layer for origin, each in self._modules.items() if origin in lines for layer in each)
            finding.modules = list(dict.fromkeys(layers))

    def _save_counts(self, info: RunInfo, summary: Summary) -> None:
        info.counts, info.seconds = summary.count_table(), round(time.monotonic() - self.began, 2)
        self.folder.write_info(info)

    def _save(self, info: RunInfo, summary: Summary, findings: list[Finding]) -> None:
        self._save_counts(info, summary)
        self.folder.write_findings(findings)
        write_reports(self.folder, info, summary)
