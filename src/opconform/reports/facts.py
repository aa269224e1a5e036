"""What the page, the Markdown summary and the commands all say about a run."""

from __future__ import annotations

from opconform.numerics.allowances import MEANINGS
from opconform.reports.layers import name_layers
from opconform.reports.text import SIMULATED, describe_failure, error_share, plural, printable
from opconform.results.findings import NOT_EXPLAINED, Finding
from opconform.results.model import OF_VALUES
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary

LINE_LENGTH = 300


def clipped(text: str, length: int | None) -> str:
    """Keeps both ends, since a long message often ends with its cause."""
    return text if length is None or len(text) <= length else f"{text[: length // 2]} … {text[-length // 2 :]}"


def one_line(text: object, length: int | None = LINE_LENGTH) -> str:
    return clipped(" ".join(printable(text).splitlines()), length)


def name_shards(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 50:,} more" if len(numbers) > 50 else ""
    return f"shard{'s' if len(numbers) > 1 else ''} {', '.join(map(str, numbers[:50]))}{more}"


def gaps(info: RunInfo, total: int) -> list[str]:
    """What the folder, with its `total` results, lacks of what it should hold."""
    notes = [f"Missing: {name_shards(info.missing_shards)}."] if info.missing_shards else []
    if info.failed_start:
        notes.append(f"The latest run did not start: {one_line(info.failed_start)}")
    if not (info.complete or info.left_out):
        notes.append(f"The run is incomplete: it stopped with {total:,} of {info.planned:,} results.")
    elif info.lacks_results(total):
        notes.append(f"The results are truncated: results.jsonl holds {total:,} of {info.planned:,}.")
    return notes


def regression_notes(info: RunInfo) -> list[str]:
    return [f"Regressed: {one_line(each)}" for each in info.regressions]


def baseline_notes(info: RunInfo) -> list[str]:
    return [
        one_line(f"{plural(count, 'failure')} cannot be compared with the baseline {info.baseline}: {reason}.")
        for reason, count in info.not_compared.items()
    ]


def program_notes(info: RunInfo) -> list[str]:
    """Of a watched program."""
    if not info.program:
        return []
    uncovered = [f"the operators {', '.join(info.uncovered)}"] if info.uncovered else []
    notes = [f"{info.program_end[0].upper()}{info.program_end[1:]}."] if info.program_end else []
    return [
        one_line(each, 1000) for each in (*notes, *(f"Not judged: {what}." for what in (*uncovered, *info.not_judged)))
    ]


def result_notes(summary: Summary) -> list[str]:
    notes = [
        f"{count:,} imprecise result{'s are of one kind,' if count > 1 else ' is explained by'} {MEANINGS[kind]}: "
        f"--allow {kind} accepts {'them' if count > 1 else 'it'}."
        for kind, count in summary.precisions.most_common()
        if kind in MEANINGS
    ]
    if odd := summary.odd_formats:
        named = ", ".join(op for op, _ in odd.most_common(3)) + (" and others" if len(odd) > 3 else "")
        notes.append(
            f"In {plural(odd.total(), 'passed case')} of {named}, a result's memory format is not torch's: "
            "--check-strides makes that a failure."
        )
    return notes


def caveats(info: RunInfo, total: int) -> list[str]:
    """What a reader must know before trusting the verdict."""
    notes = [SIMULATED] * info.simulated + gaps(info, total) + regression_notes(info) + baseline_notes(info)
    notes += program_notes(info)
    if info.shard and info.shard[1] > 1:
        notes.append(f"This is only shard {info.shard[0]} of {info.shard[1]}.")
    return notes


def run_facts(info: RunInfo) -> dict[str, str]:
    facts = {
        "Program": info.program,
        "Backend": info.backend,
        "Device": info.device,
        "Versions": ", ".join(
            f"{name} {each}" for name, each in {**info.versions, "opconform": info.opconform}.items()
        ),
        "Baseline": info.baseline,
        "Allowed": ", ".join(info.allow) or "no lower precision",
        "Switches": ", ".join(f"{name}={value}" for name, value in info.switches.items()),
        "Check": f"{info.check}, seed {info.seed}",
    }
    return {name: text for name, text in facts.items() if text}


def explanation(finding: Finding) -> list[tuple[str, str]]:
    worst = finding.worst_result if finding.worst_case != finding.case and finding.largest_error else None
    worst = None if worst and worst.reason == finding.result.reason and worst.worst is None else worst
    rows = [
        ("Layers", name_layers(finding.modules)),
        ("Worst", worst and f"{worst.case}\n{clipped(describe_failure(worst), 2 * LINE_LENGTH)}"),
        *(("Needs", each) for each in finding.needs),
        ("Any", ", ".join(finding.irrelevant)),
        ("Where", finding.where),
        ("Looks", finding.looks),
        ("Data", ", ".join(finding.data)),
        *(("Note", each) for each in finding.notes),
    ]
    return [(label, text) for label, text in rows if text]


def extent(finding: Finding) -> str:
    """How many cases it has, and how large their error is."""
    cases = (
        f"explains {plural(finding.cases, 'case')}"
        if finding.explained
        else f"{plural(finding.cases, 'case')} {NOT_EXPLAINED}"
    )
    worst = finding.worst_result or finding.result
    return f"{cases}, with errors up to {error_share(worst)}" if worst.symptom in OF_VALUES else cases


def unexplained_failures(failures: int, findings: list[Finding]) -> int:
    explaining = (each for each in findings if each.explained and each.result.known is None)
    return max(0, failures - sum(each.cases for each in explaining))


def count_findings(failures: int, findings: list[Finding]) -> str:
    left = unexplained_failures(failures, findings)
    count = sum(each.explained for each in findings)
    found = plural(count, "finding") + ", worst first" * (count > 1)
    return found + f"; {plural(left, 'failure')} {NOT_EXPLAINED}" * bool(left)
