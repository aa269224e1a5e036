"""The report in a terminal. Text is never read as markup, and no line is broken, so each can be copied."""

from __future__ import annotations

import itertools
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from textwrap import shorten

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opconform.cases.vocabulary import DTYPES
from opconform.reports.facts import (
    baseline_notes,
    clipped,
    count_findings,
    explanation,
    extent,
    program_notes,
    regression_notes,
    result_notes,
)
from opconform.reports.layers import layer_lines
from opconform.reports.text import SIMULATED, describe_failure, failure_note, plural, printable, rerun_command
from opconform.results.findings import Finding
from opconform.results.folder import HTML, METRICS
from opconform.results.harm import Harm
from opconform.results.model import Status
from opconform.results.run_info import RunInfo
from opconform.results.summary import EXAMPLES, Summary

#: Up to this many failures are listed one by one, even beside the findings that explain them.
FEW = 10
#: So many findings are shown in full, and so many more on a line each.
IN_FULL, IN_BRIEF = 5, 10
REASON_LENGTH, BRIEF_LENGTH = 1000, 120
#: Lines of reasons for unchecked cases.
UNCHECKED_LINES = 12
PIPED_WIDTH = 160
CAPTION = "Cases passed, or passed/total; ! marks failures that fail the run. Then what the checked cases covered."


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
    _print_conclusion(console, info, summary, findings, folder)


def print_watch_report(
    console: Console, info: RunInfo, summary: Summary, findings: Sequence[Finding], folder: Path
) -> None:
    if lines := layer_lines(summary.layers):
        _print_note(console, "\n".join(lines), "bold red" if summary.failures else "bold green")
    console.print()
    print_header(console, info)
    _print_unchecked(console, summary)
    _print_conclusion(console, info, summary, findings, folder)


def _print_conclusion(
    console: Console, info: RunInfo, summary: Summary, findings: Sequence[Finding], folder: Path
) -> None:
    if findings:
        _print_findings(console, info, summary, findings, folder)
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
    if summary.inherited:
        statuses = ", ".join(f"{count:,} {status}" for status, count in summary.inherited_by_status.most_common())
        console.print(printable(f"\nInherited from the baseline {info.baseline}: {statuses}."), style="magenta")
    notes = [*program_notes(info), *baseline_notes(info), *result_notes(summary)]
    if notes := notes + _next_steps(info, summary, findings, folder):
        console.print(printable("\n" + "\n".join(notes)), style="yellow")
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
        cells = [_cell(summary.cells.get((op, dtype)), failed=(op, dtype) in summary.failing_cells) for dtype in dtypes]
        exercised = (coverage.backward, len(coverage.layouts), len(coverage.modes))
        table.add_row(Text(printable(op)), *cells, *(str(count or "") for count in exercised))
    return table


def _cell(counts: Counter[Status] | None, *, failed: bool) -> Text:
    if not counts:
        return Text()
    passed, total = counts[Status.PASS], sum(counts.values())
    if passed == total:
        return Text(str(total), "green")
    return Text(f"{passed}/{total}{'!' * failed}", "red" if failed else "yellow")


def _print_unchecked(console: Console, summary: Summary) -> None:
    """Reasons that differ only in the operator's name share a line."""
    groups: dict[tuple[Status, str], Counter[str]] = {}
    for op, coverage in sorted(summary.coverage.items()):
        for (status, reason), count in coverage.unchecked.items():
            if status not in (Status.INVALID, Status.SKIPPED):
                general = reason.removesuffix(f" {op}")
                groups.setdefault((status, general.partition("\n")[0] or "other reasons"), Counter())[op] += count
    ranked = sorted(groups.items(), key=lambda group: -group[1].total())
    for (status, reason), ops in ranked[:UNCHECKED_LINES]:
        names = ", ".join(ops) if len(ops) <= 4 else plural(len(ops), "operator")
        console.print(printable(f"{ops.total():>6,} {status}: {reason} ({names})"), style="yellow")
    if rest := sum(ops.total() for _, ops in ranked[UNCHECKED_LINES:]):
        console.print(f"{rest:>6,} more were not checked; report.html gives each reason", style="yellow")
    for result in summary.examples[Status.SKIPPED][: FEW if summary.layers else None]:
        console.print(printable(f"{result.origin}: skipped {result.case}: {result.reason}"), style="yellow")


def _print_failures(console: Console, info: RunInfo, summary: Summary, skip: set[str]) -> None:
    examples = (result for status in Status if status.fails for result in summary.examples[status])
    failures = sorted(examples, key=Harm.of)[:EXAMPLES]
    for result in failures:
        if result.case not in skip:
            _print_note(console, f"{failure_note(result)}\nagain:  {rerun_command(result.case, info)}")
    if summary.failures > len(failures):
        console.print(f"\n... and {plural(summary.failures - len(failures), 'more failure')}, in results.jsonl")


def _print_findings(
    console: Console, info: RunInfo, summary: Summary, findings: Sequence[Finding], folder: Path
) -> None:
    console.print(f"\n{count_findings(summary.failures, list(findings))}.", style="bold")
    for number, finding in enumerate(findings[:IN_FULL], 1):
        _print_finding(console, info, number, finding, folder)
    if findings[IN_FULL:]:
        console.print()
    for number, finding in enumerate(findings[IN_FULL : IN_FULL + IN_BRIEF], IN_FULL + 1):
        brief = shorten(printable(finding.summary), BRIEF_LENGTH, placeholder=" ...")
        console.print(f"{number}. {finding.result.status.upper()}  {brief} ({extent(finding)})", style="red")
    if rest := findings[IN_FULL + IN_BRIEF :]:
        harms = ", ".join(f"{count} {harm}" for harm, count in Counter(str(each.harm) for each in rest).items())
        console.print(f"... and {len(rest)} more: {harms}")


def _print_finding(console: Console, info: RunInfo, number: int, finding: Finding, folder: Path) -> None:
    lines = [f"{number}. {finding.result.status.upper()}  {finding.case}    {extent(finding)}"]
    lines.append(clipped(describe_failure(finding.result), REASON_LENGTH))
    parts = [(label.lower(), text.replace("\n", "\n" + " " * 8)) for label, text in explanation(finding)]
    parts.append(("again", rerun_command(finding.case, info)))
    parts += [("script", shlex.join(["python", str(folder / finding.repro)]))] if finding.repro else []
    for label, rows in itertools.groupby(parts, key=lambda part: part[0]):
        lines.append(f"{label + ':':<8}{'; '.join(text for _, text in rows)}")
    _print_note(console, "\n".join(lines))


def _next_steps(info: RunInfo, summary: Summary, findings: Sequence[Finding], folder: Path) -> list[str]:
    steps = []
    if findings:
        first = findings[0]
        command = shlex.join(["python", str(folder / first.repro)]) if first.repro else rerun_command(first.case, info)
        steps.append(f"Start with finding 1: {command}")
    if info.standards:
        steps.append(f"The figures for Ascend's accuracy standards are in {folder / METRICS}")
    if info.left_out:
        limit = ", and without --max-elements" if any("elements" in reason for reason in info.left_out) else ""
        steps.append(f"To check the cases that were left out, run it again with --resume{limit}.")
    elif not all(each.explained for each in findings):
        steps.append(
            f"To explain the rest, run it again with {'--resume and ' * (not info.program)}a longer --shrink-time."
        )
    if summary.failures > FEW:
        if not info.baseline and info.backend != "cpu":
            steps.append("To set aside what torch's own kernels get wrong too, add --baseline cpu.")
        steps.append(f"Every failure is in {folder / HTML}")
    return steps


def _print_note(console: Console, note: str, style: str = "bold red") -> None:
    headline, *rest = printable(note).split("\n")
    console.print(f"\n{headline}", style=style)
    if rest:
        console.print("\n".join(f"       {line}" for line in rest))
