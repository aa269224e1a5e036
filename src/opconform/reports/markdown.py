"""`summary.md`, for a CI job's page. Every list is capped, since such pages limit their size."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from opconform.reports.facts import (
    caveats,
    explanation,
    extent,
    one_line,
    result_notes,
    run_facts,
    unexplained_failures,
)
from opconform.reports.layers import layer_lines
from opconform.reports.text import describe_failure, plural, rerun_command
from opconform.results.findings import Finding
from opconform.results.merge import script_path
from opconform.results.model import Status
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary

ITEMS = 20
CODE_LENGTH = 2000
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\\": "&#92;", "|": "&#124;"}
# Markup, and what a CI page turns into links, mentions, emoji or mathematics. A word's inner underscores are inert.
_ACTIVE = re.compile(r"[&<>\\|`*\[\]~$@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+]|(?<=\d)[.)](?= )")


def text(value: object) -> str:
    """One line that Markdown shows as it is, in a table too."""
    return _ACTIVE.sub(lambda match: _ENTITIES.get(match[0], "\\" + match[0]), one_line(value).strip())


def code(value: object) -> str:
    """Not for tables, where a bar would end the cell."""
    line = one_line(value, CODE_LENGTH)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"`{line}`" if fence == "`" else f"{fence} {line} {fence}"


def write_markdown(
    file: IO[str], info: RunInfo, summary: Summary, findings: list[Finding], known: Counter[str]
) -> None:
    """`known` counts the expected failures by their reason."""
    status, verdict = summary.verdict(info)
    counts = ", ".join(f"{count:,} {name}" for name, count in summary.count_table().items())
    facts = {**run_facts(info), "Cases": f"{summary.total:,} in {info.seconds:.1f} s: {counts or 'none'}"}
    blocks = [
        f"## {('✅', '❌', '⚠️')[status]} opconform: {verdict}",
        *map(text, layer_lines(summary.layers)),
        *(f"> **{text(note)}**" for note in caveats(info, summary.total)),
        *map(text, result_notes(summary)),
        "\n".join(f"- **{name}:** {text(value)}" for name, value in facts.items()),
        *_section("Findings, worst first", [_finding(each, info) for each in findings]),
        *_failures(summary, findings),
        *_section("Known failures", [f"{plural(count, 'case')}: {text(why)}" for why, count in known.most_common()]),
        *_section("Inherited from the baseline", [f"{n:,} {name}" for name, n in summary.inherited_by_status.items()]),
        *_section("Stale expectations, which no longer match a failure", list(map(code, info.stale_expectations))),
        *_section("Not checked", _unchecked(summary)),
        *_operators(summary),
        "`report.html` in the results folder has every case.",
    ]
    file.write("\n\n".join(blocks) + "\n")


def _section(heading: str, items: Sequence[str], total: int = 0) -> Iterator[str]:
    if items:
        rest = max(total, len(items)) - len(items[:ITEMS])
        yield f"### {heading}"
        yield "\n".join(f"- {item}" for item in [*items[:ITEMS], *[f"… and {rest:,} more"] * (rest > 0)])


def _finding(finding: Finding, info: RunInfo) -> str:
    result = finding.result
    lines = [
        f"**{result.status}** {code(finding.case)} {extent(finding)}",
        text(describe_failure(result)),
        *(f"{label}: {text(value)}" for label, value in explanation(finding)),
        *([] if result.known is None else [f"Known: {text(result.known)}"]),
        f"Again: {code(rerun_command(finding.case, info))}",
        *([f"Script: {code(finding.repro)}"] if script_path(finding) else []),
    ]
    return "\n  - ".join(lines)


def _failures(summary: Summary, findings: list[Finding]) -> Iterable[str]:
    if not (total := unexplained_failures(summary.failures, findings)):
        return ()
    explained = {case for finding in findings if finding.explained for case in finding.members}
    examples = [each for status in Status if status.fails for each in summary.examples[status]]
    items = [
        f"**{each.status}** {code(each.case)}: {text(describe_failure(each))}"
        for each in examples
        if each.case not in explained
    ]
    heading = "Failures that no finding explains" if findings else "Failures"
    return _section(heading, items, total) if items else _section(heading, [plural(total, "case")])


def _unchecked(summary: Summary) -> list[str]:
    rows = [(count, op, *key) for op, each in summary.coverage.items() for key, count in each.unchecked.items()]
    rows.sort(key=lambda row: (row[2] is not Status.INVALID, -row[0], row[1]))
    return [f"{text(op)}, {count:,} {status}: {text(why or 'other reasons')}" for count, op, status, why in rows]


def _operators(summary: Summary) -> Iterator[str]:
    by_op: dict[str, Counter[Status]] = {}
    for (op, _), counts in sorted(summary.cells.items()):
        by_op.setdefault(op, Counter()).update(counts)
    if by_op:
        statuses = [status for status in Status if summary.counts[status]]
        rows = [
            ["operator", *statuses],
            ["---", *["--:"] * len(statuses)],
            *([text(op), *(f"{n[status]:,}" if n[status] else "" for status in statuses)] for op, n in by_op.items()),
        ]
        yield "### Operators"
        yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
