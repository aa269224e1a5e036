"""The report in a terminal. Text is never read as markup, and no line is broken, so each can be copied."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opconform.cases.vocabulary import DTYPES
from opconform.reports.facts import regression_notes
from opconform.reports.text import SIMULATED, describe_failure, failure_note, plural, printable, rerun_command
from opconform.results.findings import Finding
from opconform.results.model import Status
from opconform.results.run_info import RunInfo
from opconform.results.summary import EXAMPLES, Summary

#: Up to this many failures are listed one by one, even beside the findings that explain them.
FEW = 10
#: Lines of reasons for unchecked cases.
UNCHECKED_LINES = 12
PIPED_WIDTH = 160
CAPTION = "Cases passed, or passed/total; ! marks failures. Then what the checked cases covered."


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    return console


def print_header(console: Console, info: RunInfo) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in info.versions.items())
    console.print(printable(f"Backend {info.backend}: {info.device} ({versions})"), style="bold")
    if info.allow:
        console.print(printable(f"Allowed: {', '.join(info.allow)}"))


def print_report(console: Console, info: RunInfo, summary: Summary, findings: Sequence[Finding], folder: Path) -> None:
    if summary.total:
        table = _counts_table(summary)
        # At its full width even in a narrow terminal, which would otherwise cut the numbers short.
        table.width = console.measure(table, options=console.options.update_width(10 * PIPED_WIDTH)).maximum
        console.print(table, soft_wrap=False, crop=False)
        console.print(CAPTION, style="dim")
    _print_unchecked(console, summary)
    if not findings or summary.failures <= FEW:
        _print_failures(console, info, summary, skip={finding.case for finding in findings})
    for finding in findings:
        _print_finding(console, info, finding, folder)
    for result in summary.examples[Status.INVALID]:
        console.print(printable(f"\n{result.origin}: {result.case}\n  invalid: {result.reason}"), style="red")
    for pattern in info.stale_expectations[:FEW]:
        console.print(printable(f"Stale expectation, no longer matches a failure: {pattern}"), style="yellow")
    if more := len(info.stale_expectations[FEW:]):
        console.print(f"... and {more} more, in run.json", style="yellow")
    if unreached := len(info.unreached_expectations):
        console.print(f"These cases did not reach {plural(unreached, 'expectation')}; see run.json.", style="dim")
    for note in regression_notes(info):
        console.print(note, style="red")
    code, verdict = summary.verdict(info)
    counts = ", ".join(f"{count:,} {status}" for status, count in summary.count_table().items())
    console.print(
        printable(f"\n{plural(summary.total, 'case')} in {info.seconds:.1f} s: {counts or 'none'}. Results: {folder}")
    )
    console.print(verdict, style="bold green" if code == 0 else "bold red")
    if info.simulated:
        console.print(SIMULATED, style="yellow")


def _counts_table(summary: Summary) -> Table:
    dtypes = [dtype for dtype in DTYPES if any(key[1] == dtype for key in summary.cells)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("operator", no_wrap=True)
    for heading in (*dtypes, "backward", "layouts", "modes"):
        table.add_column(heading, justify="right", no_wrap=True)
    for op, coverage in sorted(summary.coverage.items()):
        cells = [_cell(summary.cells.get((op, dtype))) for dtype in dtypes]
        exercised = (coverage.backward, len(coverage.layouts), len(coverage.modes))
        table.add_row(Text(printable(op)), *cells, *(str(count or "") for count in exercised))
    return table


def _cell(counts: Counter[Status] | None) -> Text:
    if not counts:
        return Text()
    passed, total = counts[Status.PASS], sum(counts.values())
    failed = any(status.fails for status in counts)
    if passed == total:
        return Text(str(total), "green")
    return Text(f"{passed}/{total}{'!' * failed}", "red" if failed else "yellow")


def _print_unchecked(console: Console, summary: Summary) -> None:
    """Reasons that differ only in the operator's name share a line."""
    groups: dict[tuple[Status, str], Counter[str]] = {}
    for op, coverage in sorted(summary.coverage.items()):
        for (status, reason), count in coverage.unchecked.items():
            if status not in (Status.INVALID, Status.SKIPPED):
                general = reason.removesuffix(f" {op}") if reason.endswith(f"function {op}") else reason
                groups.setdefault((status, general.partition("\n")[0] or "other reasons"), Counter())[op] += count
    ranked = sorted(groups.items(), key=lambda group: -group[1].total())
    for (status, reason), ops in ranked[:UNCHECKED_LINES]:
        names = ", ".join(ops) if len(ops) <= 4 else plural(len(ops), "operator")
        console.print(printable(f"{ops.total():>6,} {status}: {reason} ({names})"), style="yellow")
    if rest := sum(ops.total() for _, ops in ranked[UNCHECKED_LINES:]):
        console.print(f"{rest:>6,} more were not checked; report.html gives each reason", style="yellow")
    for result in summary.examples[Status.SKIPPED]:
        console.print(printable(f"{result.origin}: skipped {result.case}: {result.reason}"), style="yellow")


def _print_failures(console: Console, info: RunInfo, summary: Summary, skip: set[str]) -> None:
    failures = [result for status in Status if status.fails for result in summary.examples[status]][:EXAMPLES]
    for result in failures:
        if result.case not in skip:
            _print_note(console, f"{failure_note(result)}\nagain:  {rerun_command(result.case, info)}")
    if summary.failures > len(failures):
        console.print(f"\n... and {plural(summary.failures - len(failures), 'more failure')}, in results.jsonl")


def _print_finding(console: Console, info: RunInfo, finding: Finding, folder: Path) -> None:
    lines = [f"{finding.result.status.upper()}  {finding.case}    explains {plural(finding.cases, 'case')}"]
    lines.append(describe_failure(finding.result))
    parts = {
        "needs": "; ".join(finding.needs),
        "any": ", ".join(finding.irrelevant),
        "where": finding.where,
        "looks": finding.looks,
        "note": "; ".join(finding.notes),
        "again": rerun_command(finding.case, info),
        "script": finding.repro and shlex.join(["python", str(folder / finding.repro)]),
    }
    _print_note(console, "\n".join(lines + [f"{label + ':':<8}{text}" for label, text in parts.items() if text]))


def _print_note(console: Console, note: str) -> None:
    headline, *rest = printable(note).split("\n")
    console.print(f"\n{headline}", style="bold red")
    console.print("\n".join(f"       {line}" for line in rest))
