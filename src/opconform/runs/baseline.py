"""`--baseline`: a stored run, or a backend that is given the cases that failed or were measured."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path

from opconform.backends.names import is_backend, kernels_path
from opconform.engine.messages import Task
from opconform.engine.runner import Runner
from opconform.errors import BackendUnavailable, CaseError, UsageError
from opconform.language import parse_case
from opconform.results.baseline import Baseline, kin_of
from opconform.results.folder import ResultsFolder
from opconform.results.model import Result, Status
from opconform.results.run_info import RunInfo
from opconform.runs.progress import Meter

FEW_CRASHES, RETRIES = 2, 6


def stored_baseline(name: str, warn: Callable[[str], None]) -> Baseline | None:
    """None if `name` is a backend's."""
    if not name.strip():
        raise UsageError("--baseline takes a backend or a results folder")
    folder = ResultsFolder(Path(name).expanduser(), warn)
    is_path = folder.path.exists() or "/" in name
    if not folder.has_run() and (is_backend(name) or kernels_path(name) or not is_path):
        return None
    try:
        return Baseline(name, folder.info(), folder.results())
    except UsageError as error:
        raise UsageError(f"cannot use the baseline: {error}") from None


class LiveBaseline(Baseline):
    def __init__(self, name: str, open_runner: Callable[[], Runner], describe: Callable[[Runner], RunInfo]) -> None:
        """Starts the backend once, so that one that cannot start costs no run."""
        self._open_runner = open_runner
        self._runner: Runner | None = None
        try:
            with closing(open_runner()) as runner:
                super().__init__(name, describe(runner))
        except UsageError as error:
            raise UsageError(f"the baseline is no results folder, and as a backend it cannot start: {error}") from None

    def excuses(self, result: Result, ours: RunInfo) -> bool:
        if result.case not in self._checked:
            with suppress(BackendUnavailable):  # the backend under test may be holding the device
                if self._runner is None:
                    self._runner = self._open_runner()
                    self._runner.start()
                self.add(self._runner.run(_tasks([result.case])))
        return super().excuses(result, ours)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.close()
        self._runner = None

    def catch_up(self, results: Callable[[], Iterable[Result]]) -> None:
        wanted = (result.case for result in results() if result.status.fails or result.metrics)
        lacking = [case for case in wanted if case not in self._checked]
        with closing(self._open_runner()) as runner, Meter("checking the baseline", len(lacking)) as meter:
            runner.start()
            for done, result in enumerate(runner.run(_tasks(lacking)), 1):
                self.add([result])
                if meter.is_due():
                    meter.show(done, f"{done:,} of {len(lacking):,} cases")
            kins = {kin_of(result) for result in results() if self.is_by_luck(result) and not self.shares(result)}
            if kins:
                self.add(runner.run(_tasks(result.case for result in results() if kin_of(result) in kins)))
            # Even where nothing failed, it has to show that it can check one of the cases.
            others = (result.case for result in results() if result.status.checked)
            if self.is_empty:
                for result in runner.run(_tasks(others)):
                    self.add([result])
                    if not self.is_empty:
                        break


def unsteady_crashes(runner: Runner, crashes: Iterable[Result]) -> set[str]:
    """The cases that survive in one of a few new workers. Many crashes in one kin of operators are no bad luck."""
    by_kin: dict[str, list[str]] = defaultdict(list)
    for result in crashes:
        by_kin[kin_of(result)].append(result.case)

    def survives(case: str) -> bool:
        runner.release()
        return any(result.status is Status.PASS for result in runner.run(_tasks([case])))

    few = (case for cases in by_kin.values() if len(cases) <= FEW_CRASHES for case in cases)
    return {case for case in few if any(survives(case) for _ in range(RETRIES))}


def _tasks(lines: Iterable[str]) -> Iterable[Task]:
    for line in lines:
        with suppress(CaseError):  # two long sequences together can pass the limits of a line
            yield Task.of(parse_case(line))
