"""The text that `opconform diff` prints."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from opconform.reports.facts import one_line
from opconform.reports.text import plural, rerun_command
from opconform.results.diff import Change, ChangeKind, Diff, environment_changes
from opconform.results.run_info import RunInfo

#: Each kind's heading and colour.
_HEADINGS = {
    ChangeKind.BROKE: ("Broke", "red"),
    ChangeKind.FIXED: ("Fixed", "green"),
    ChangeKind.UNCHECKED: ("Became unsupported, or otherwise unchecked", "yellow"),
    ChangeKind.NOW_CHECKED: ("Now checked, and passing", "green"),
    ChangeKind.FAILS_DIFFERENTLY: ("Failing in another way", "yellow"),
    ChangeKind.WORSE: ("Failing much worse, or with another exception", "yellow"),
    ChangeKind.CLOSER: ("Much closer to the bound", "yellow"),
    ChangeKind.SLOWER: ("Slower", "yellow"),
    ChangeKind.ONLY_OLD: ("Only in the old run", None),
    ChangeKind.ONLY_NEW: ("Only in the new run, and not failing", None),
}
_OPERATORS_NAMED = 6


def diff_sections(diff: Diff, old: RunInfo, new: RunInfo, limit: int) -> Iterator[tuple[str, str | None, list[str]]]:
    """The heading, colour and lines of each section that is not empty. A `limit` of 0 lists everything."""
    if rows := environment_changes(old, new):
        lines = [one_line(f"{name}: {was} -> {now}") for name, was, now in rows]
        yield "Environment", None, lines[: limit or None] + _rest(len(lines), limit)
    for kind, changes in diff.changes.items():
        heading, colour = _HEADINGS[kind]
        if changes:
            lines = [line for change in changes[: limit or None] for line in _describe(kind, change)]
            lines += _rest(len(changes), limit)
            if kind is ChangeKind.BROKE:
                lines.append("again: " + rerun_command(changes[0].case, new).replace("\n", " "))
            yield f"{heading}: {plural(len(changes), 'case')}{_by_operator(changes)}", colour, lines
        if kind is ChangeKind.SLOWER and (slower := diff.slower_operators):
            lines = [f"{one_line(op)}: {median:.1f}x, the median of {cases:,} cases" for op, median, cases in slower]
            heading = f"Slower throughout: {plural(len(slower), 'operator')}"
            yield heading, colour, lines[: limit or None] + _rest(len(lines), limit)


def diff_conclusion(diff: Diff) -> str:
    broke, fixed = len(diff.changes[ChangeKind.BROKE]), len(diff.changes[ChangeKind.FIXED])
    besides = f" {diff.worse:,} became much worse." * bool(diff.worse)
    besides += f" No longer checked: {plural(diff.lost, 'case')}." * bool(diff.lost)
    return (
        f"{plural(broke, 'case') if broke else 'Nothing'} broke. "
        f"Of {plural(diff.shared, 'case')} in both runs: {fixed:,} fixed, {diff.still_failing:,} still failing."
        f"{besides}"
    )


def _rest(count: int, limit: int) -> list[str]:
    return [f"... and {count - limit:,} more; --limit 0 lists all"] if 0 < limit < count else []


def _by_operator(changes: list[Change]) -> str:
    counts = Counter(change.new.op for change in changes if change.new and change.new.op)
    ranked = sorted(counts.items(), key=lambda each: (-each[1], each[0]))
    names = [f"{one_line(op)} {count:,}" for op, count in ranked[:_OPERATORS_NAMED]]
    return f" ({', '.join(names + ['...'] * (len(ranked) > len(names)))})" if len(ranked) > 1 else ""


def _describe(kind: ChangeKind, change: Change) -> list[str]:
    old, new = change.old, change.new
    if old and new and kind is ChangeKind.CLOSER:
        what = f"{old.closeness:.2f} -> {new.closeness:.2f} of the bound"
    elif old and new and old.seconds and new.device_seconds and kind is ChangeKind.SLOWER:
        what = f"{_duration(old.seconds)} -> {_duration(new.device_seconds)} ({new.device_seconds / old.seconds:,.1f}x)"
    elif old and old.failure and new and kind is ChangeKind.WORSE and old.failure.worst and new.worst:
        what = f"an error of {old.failure.relative_error:.2g} -> {new.relative_error:.2g} of the largest value"
    else:
        what = f"{old.status if old else 'absent'} -> {new.status if new else 'absent'}"
    lines = [f"{one_line(change.case, None)}    {what}"]
    if old and old.failure and kind is ChangeKind.WORSE:
        lines.append(f"    before: {one_line(old.failure.reason)}")
    if new and new.reason and kind is not ChangeKind.ONLY_NEW:
        lines.append(f"    {one_line(new.reason)}")
    if new and new.known is not None:
        lines.append(f"    a known failure: {one_line(new.known)}")
    return lines


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
