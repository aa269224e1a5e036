"""From a run's results to a few entries that cover its failures, and little else."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opconform.cases.model import Call
from opconform.cases.names import result_label
from opconform.declaration.features import BACKWARD, DTYPE
from opconform.declaration.registry import OPERATORS, get_operator
from opconform.errors import CaseError
from opconform.expectations import severity
from opconform.expectations.conditions import Condition, spelled
from opconform.expectations.names import is_feature
from opconform.expectations.patterns import matched_features
from opconform.expectations.regions import Evidence, Finder, Region
from opconform.expectations.table import Column, rows_of, sets_by_key, union
from opconform.language import parse_case
from opconform.results.error_text import gist
from opconform.results.findings import Finding
from opconform.results.model import OF_VALUES, Result, Status

#: A case with fewer outputs may pass by luck, and so may one that came this near its bound.
FEW_OUTPUTS, NEAR_MISS = 8, 0.5
REASON_LENGTH = 200

Entry = dict[str, Any]


def exact_entries(failures: Iterable[Result]) -> list[Entry]:
    return [
        {"case": each.case, **_how([each]), "reason": (each.reason or str(each.status)).split("\n")[0]}
        for each in failures
    ]


def _how(failures: Sequence[Result]) -> Entry:
    return {**severity.way_of(failures), **severity.limits_of(failures)}


def propose(failures: Sequence[Result], passes: Iterable[Result], findings: Sequence[Finding]) -> list[Entry]:
    """Their counts are still to be taken."""
    kins = {get_operator(each.op).kin for each in failures if each.op in OPERATORS}
    related = (each for each in passes if each.op in OPERATORS and get_operator(each.op).kin in kins)
    # Sorted, since the journal's order depends on the workers.
    rows = list(_with_calls(sorted((*failures, *related), key=lambda each: each.case)))
    results, features = [result for result, _ in rows], [matched_features(call) for _, call in rows]
    names = sorted(filter(is_feature, {name for each in features for name in each}))
    names.sort(key=lambda name: name.startswith("output "))  # where either would do, an argument explains more
    finding_of = {case: finding for finding in findings for case in finding.members}

    def cases_where(truths: Iterable[object]) -> int:
        return sets_by_key([bool(each) for each in truths]).get(True, 0)

    failed = cases_where(each.status.fails for each in results)
    lucky = cases_where(_may_pass_by_luck(*row) for row in rows)
    flaky = cases_where(severity.is_flaky(each) or _is_by_luck(finding_of.get(each.case)) for each in results)
    evidence = Evidence(
        columns=[Column(name, features) for name in names],
        ops=dict(sorted(sets_by_key([call.op for _, call in rows]).items())),
        passed=cases_where(not each.status.fails for each in results),
        sure=failed & ~flaky & cases_where(map(severity.is_sure, results)),
        flaky=flaky,
        sizes=list(sets_by_key([severity.size_class(each) if each.worst else None for each in results]).values()),
        tensors=list(sets_by_key([each.tensor for each in results]).values()),
    )
    by_kin = sets_by_key([get_operator(call.op).kin for _, call in rows]).values()
    entries = []
    for kind, cases in sets_by_key([_kind(each) if each.status.fails else None for each in results]).items():
        finder = Finder(replace(evidence, passed=evidence.passed & ~lucky) if kind == "values" else evidence)
        groups = [group for kin in by_kin if cases & kin for group in _by_size(cases & kin, results)]
        for region in finder.regions(groups):
            members = [results[row] for row in rows_of(region.failures)]
            varies = {"varies": True} if region.failures & flaky or _is_scattered(region, evidence) else {}
            entries.append({**_selection(region), **_how(members), **varies, "reason": _reason(region, members)})
    return sorted(entries, key=lambda entry: str(entry["op"]).strip("['"))


def _by_size(failures: int, results: Sequence[Result]) -> list[int]:
    """Slight errors apart from far larger ones, under whose limit they could grow unseen."""
    rows = sorted(rows_of(failures), key=lambda row: results[row].relative_error)
    for at in range(len(rows) - severity.APART, severity.APART - 1, -1):
        if severity.lie_apart(results[rows[at - 1]], results[rows[at]]):
            slight = union(1 << row for row in rows[:at])
            return [slight, failures & ~slight]
    return [failures]


def _with_calls(results: Iterable[Result]) -> Iterator[tuple[Result, Call]]:
    for result in results:
        with suppress(CaseError):  # two long sequences together can pass the limits of a line
            yield result, result.suspects(parse_case(result.case))[-1]


def _may_pass_by_luck(result: Result, call: Call) -> bool:
    outputs = math.prod(call.output_shape or (0,))
    return call.rejects or min(outputs, call.input.numel) < FEW_OUTPUTS or (result.closeness or 0) > NEAR_MISS


def _is_by_luck(finding: Finding | None) -> bool:
    words = [*finding.needs, *finding.notes] if finding else []
    return any(each.startswith("many runs") or each.endswith("depends on luck") for each in words)


def _is_scattered(region: Region, evidence: Evidence) -> bool:
    """No condition explains its failures, so they may depend on luck or on the order of the cases."""
    return not region.conditions and 4 * region.failures.bit_count() < (region.cases & evidence.passed).bit_count()


def _kind(result: Result) -> Hashable:
    """Failures of different kinds never share an entry."""
    if result.symptom in OF_VALUES:
        return "values"
    if result.status is not Status.ERROR:
        return result.status, result.symptom
    words = [word for word in gist(result.message).split() if re.fullmatch(r"[A-Za-z]+[:,;]?", word)]
    return tuple(word for word in words if word.rstrip(":,;") not in OPERATORS)[:4]


def _selection(region: Region) -> Entry:
    where = {name: condition.to_toml() for name, condition in region.conditions.items()}
    entry = {"op": severity.one_or_many(region.ops)}
    entry |= {name: where.pop(name) for name in (DTYPE, BACKWARD) if isinstance(where.get(name), (str, list, bool))}
    return {**entry, "where": where} if where else entry


def _reason(region: Region, failures: Sequence[Result]) -> str:
    first = min(failures, key=lambda each: len(each.case))
    if first.symptom in OF_VALUES:
        status = Counter(each.status for each in failures).most_common(1)[0][0]
        tensors = Counter(each.tensor or "" for each in failures).most_common()
        what = f"{status} {' or '.join(result_label(name) for name, _ in tensors)}"
        typical = sorted(each.relative_error for each in failures)[len(failures) // 2]
        what += f", typically by {100 * typical:.2g}%" if typical < 0.5 else ", grossly"
    else:
        what = gist(first.message.partition("\n")[0] or str(first.status))[:REASON_LENGTH]
    needs = "; ".join(f"{name} {_in_words(condition)}" for name, condition in region.conditions.items())
    ops = ", ".join(region.ops) if len(region.ops) <= 4 else f"{len(region.ops)} operators"
    return f"{ops}: {what}" + f"; with {needs}" * bool(needs)


def _in_words(condition: Condition) -> str:
    parts = {
        "": " or ".join(map(spelled, condition.any_of or ())),
        "not ": " or ".join(map(spelled, condition.none_of)),
        "from ": condition.min,
        "up to ": condition.max,
        "a multiple of ": condition.multiple_of,
        "no multiple of ": condition.not_multiple_of,
    }
    return ", ".join(f"{words}{value}" for words, value in parts.items() if value not in (None, ""))
