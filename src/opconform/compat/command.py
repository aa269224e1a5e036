"""A whole run of `opconform test`. No torch."""

from __future__ import annotations

import time
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path

from opconform.compat.discover import find_files
from opconform.compat.model import TestOutcome
from opconform.compat.report import JUNIT_START, MARKS, TestReport
from opconform.compat.supervisor import Supervisor
from opconform.engine.settings import CheckSettings
from opconform.errors import UsageError
from opconform.reports.text import printable

UNFINISHED = "the run did not start, or did not get to its end"


def run_tests(
    targets: list[Path], backend: str, settings: CheckSettings, *, strict: bool, keyword: str, junit: Path | None
) -> int:
    """The exit status. Raises `UsageError` for a run that checked nothing."""
    began = time.monotonic()
    if junit and junit.is_file() and junit.read_bytes().startswith(JUNIT_START):
        unfinished = TestReport(simulated=False, routed_to=None, strict=False)
        unfinished.outcomes.append(TestOutcome("opconform", "", "failed", UNFINISHED))
        with suppress(OSError):  # an earlier run's, which would stand for this one if it failed to start
            junit.write_bytes(unfinished.junit())
    if not find_spec("pytest"):
        raise UsageError("opconform test runs its files with pytest, which is not installed; pip install pytest")
    if not (files := find_files(targets)):
        raise UsageError(f"no tests found in {', '.join(map(str, targets))}")
    if junit:
        _check_writable(junit, files)
    with Supervisor(backend, settings, strict=strict, keyword=keyword) as supervisor:
        options, routed = supervisor.job, supervisor.backend
        report = TestReport(options.npu is None or bool(routed and routed.simulated), options.routed_to, strict)
        header = "device: " + ("a simulated NPU" if options.npu is None else f"npu:{options.npu}")
        if routed:
            header += f"; its operators run on {routed.device}"
        print(printable("\n".join([*supervisor.notes, header])), flush=True)
        try:
            for file in files:
                _run_file(supervisor, file, report)
        except KeyboardInterrupt:
            report.interrupted = True
    print(report.text(time.monotonic() - began), flush=True)
    if junit:
        try:
            junit.write_bytes(report.junit())
        except OSError as error:
            raise UsageError(f"cannot write {junit}: {error.strerror}") from None
    if report.interrupted:
        raise KeyboardInterrupt
    if report.counts["failed"] or report.finding_count:
        return 1
    if reason := report.why_nothing_was_checked():
        raise UsageError(f"no tests match -k {keyword!r}" if keyword and not report.outcomes else reason)
    return 0


def _run_file(supervisor: Supervisor, file: Path, report: TestReport) -> None:
    print(printable(file), end=" ", flush=True)
    before = len(report.outcomes)
    try:
        with closing(supervisor.run_file(file)) as outcomes:
            for outcome in outcomes:
                report.outcomes.append(outcome)
                print(MARKS[outcome.status], end="", flush=True)
        if len(report.outcomes) == before:
            print("(no tests)", end="")
    finally:
        print(flush=True)


def _check_writable(junit: Path, files: list[Path]) -> None:
    """Before the run, whose results would otherwise be lost."""
    if junit.resolve() in {file.resolve() for file in files}:
        raise UsageError(f"--junit would overwrite the test file {junit}")
    existed = junit.exists()
    try:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.open("ab").close()
        if not existed:
            junit.unlink()
    except OSError as error:
        raise UsageError(f"cannot write {junit}: {error.strerror}") from None
