"""`junit.xml`: one testcase for each case."""

from __future__ import annotations

from collections.abc import Iterable
from typing import IO
from xml.sax.saxutils import escape, quoteattr

from opconform.reports.facts import clipped
from opconform.reports.layers import layer_name
from opconform.reports.text import SIMULATED, describe_failure, printable, rerun_command
from opconform.results.model import Result, Status
from opconform.results.run_info import RunInfo
from opconform.results.scope import share_that_ran
from opconform.results.summary import Summary

#: GitLab takes 30 MB a file. Once the failures' texts have taken this many bytes, the rest get a brief message only.
DETAIL_BYTES = 8_000_000
MESSAGE_LENGTH, BRIEF_LENGTH = 1000, 120


def attribute(value: object) -> str:
    return quoteattr(printable(value))


def _tag(result: Result) -> str | None:
    if result.status is Status.PASS:
        return None
    if result.fails_run:
        return "failure" if result.status in (Status.WRONG, Status.IMPRECISE) else "error"
    return "error" if result.status is Status.INVALID else "skipped"


def _errors_of_the_run(info: RunInfo, summary: Summary) -> list[tuple[str, str, str]]:
    """What no case shows. Without these a CI server would take the cases that it has for a pass."""
    errors = []
    if info.failed_start:
        errors.append(("the run started", "failed start", info.failed_start))
    if info.program_end:
        errors.append(("the program ended well", "program", info.program_end))
    if info.missing_shards or info.lacks_results(summary.total):
        errors.append(("the run is complete", "incomplete", "results are missing"))
    elif not summary.checked_anything and (info.planned or info.program):
        errors.append(("something was checked", "unchecked", "nothing was checked"))
    if info.regressions:
        errors.append(("nothing regressed", "regression", "\n".join(info.regressions)))
    return errors


def write_junit(file: IO[str], info: RunInfo, summary: Summary, results: Iterable[Result]) -> None:
    """Streams `results`, which `summary` has already counted."""
    failures = summary.failures_of(Status.WRONG) + summary.failures_of(Status.IMPRECISE)
    errors = summary.failures - failures + summary.counts[Status.INVALID]
    skipped = summary.total - summary.counts[Status.PASS] - failures - errors
    whole_run = _errors_of_the_run(info, summary)
    partial = share_that_ran(info, summary.coverage).strip()
    tests, errors = summary.total + len(whole_run) + bool(partial), errors + len(whole_run)
    skipped += bool(partial)
    counts = f'tests="{tests}" failures="{failures}" errors="{errors}" skipped="{skipped}"'
    name = f"opconform {info.backend}" + (" (simulated)" if info.simulated else "")
    file.write(f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {counts}>\n')
    file.write(f'<testsuite name={attribute(name)} {counts} time="{info.seconds:.3f}">\n<properties>\n')
    properties = {"device": info.device, "seed": info.seed, "allow": " ".join(info.allow), **info.versions}
    for key, value in {**properties, **({"simulated": SIMULATED} if info.simulated else {})}.items():
        file.write(f"<property name={attribute(key)} value={attribute(value)}/>\n")
    file.write("</properties>\n")
    room = DETAIL_BYTES
    for result in results:
        name = result.case if result.step is None else f"{layer_name(result)}, step {result.step}: {result.case}"
        head = f"<testcase classname={attribute(result.op)} name={attribute(name)}"
        head += f' time="{result.device_seconds or 0:.6f}"'
        if (tag := _tag(result)) is None:
            file.write(f"{head}/>\n")
            continue
        known = "" if result.known is None else f"expected failure ({result.known}); "
        reason = result.reason if room > 0 else result.synopsis
        words = f"{known}{'inherited from the baseline; ' * result.inherited}{result.status}: {reason}"
        message, body = attribute(clipped(words, MESSAGE_LENGTH if room > 0 else BRIEF_LENGTH)), ""
        if result.status.fails and room > 0:
            body = escape(f"{describe_failure(result)}\n{rerun_command(result.case, info)}")
        room -= len(f"{message}{body}".encode())
        file.write(f'{head}><{tag} type="{result.status}" message={message}>{body}</{tag}></testcase>\n')
    if partial:
        left_out = f'<skipped type="partial" message={attribute(partial)}/>'
        file.write(f'<testcase classname="opconform" name="every case ran">{left_out}</testcase>\n')
    for claim, kind, message in whole_run:
        error = f'<error type="{kind}" message={attribute(message)}/>'
        file.write(f'<testcase classname="opconform" name="{claim}">{error}</testcase>\n')
    file.write("</testsuite>\n</testsuites>\n")
