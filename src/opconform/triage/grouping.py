"""From each kin's clusters to a run's findings: one for each cause, wherever it shows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from opconform.cases.names import INDICES, OUTPUT, result_label
from opconform.declaration.registry import get_operator
from opconform.numerics.allowances import MEANINGS
from opconform.results.findings import NOT_EXPLAINED, Finding
from opconform.results.harm import worst_of
from opconform.results.model import Status
from opconform.triage.clusters import Cluster, Example, Failure, essential
from opconform.triage.examples import OUT_OF_TIME
from opconform.triage.shrink import elements

#: Wrong results that need the same unusual things in this many kins of operators have one cause.
WIDESPREAD = 3
NAMED_OPERATORS = 4


def with_gradients(clusters: list[Cluster]) -> list[Cluster]:
    """Of one kin. A forward fault takes in the cases where only its wrong gradient shows."""
    kept = list(clusters)
    for other in clusters:
        if owner := next((each for each in kept if each.spoils_the_gradient_of(other)), None):
            owner.rules += other.rules
            kept.remove(other)
    return kept


def across_operators(clusters: Iterable[Cluster]) -> list[Cluster]:
    """Joins those that raise one exception, or fail alike in many kins, on the same trigger. Never crashes.

    A backend's own form of indices is one matter, wherever it shows.
    """
    groups: dict[Hashable, list[Cluster]] = defaultdict(list)
    for cluster in filter(lambda each: each.members, clusters):
        example = cluster.example
        kind, marks = example.kind, frozenset(example.explanation.marks)
        if example.result.has_odd_indices:
            groups[INDICES].append(cluster)
            continue
        is_telling = kind.status is Status.ERROR or (kind.symptom is not None and bool(essential(set(marks))))
        may_join = is_telling and example.settled and not cluster.keeps_state
        groups[(kind, marks) if may_join else cluster].append(cluster)
    joined = []
    for first, *others in groups.values():
        is_one = first.example.kind.status is Status.ERROR or first.example.result.has_odd_indices
        if others and (is_one or len(_kins([first, *others])) >= WIDESPREAD):
            while others:
                first.absorb(others.pop())
        joined += [first, *others]
    return joined


def _kins(clusters: Iterable[Cluster]) -> set[str]:
    return {get_operator(rule.op).kin for cluster in clusters for rule in cluster.rules}


def is_of_one_kin(cluster: Cluster) -> bool:
    return len(_kins([cluster])) == 1


def by_precision(failures: Iterable[Failure]) -> list[Cluster]:
    """One lower precision is one cause, with its `wrong` results apart. The examples are still to be shrunk."""
    groups: dict[Hashable, list[Failure]] = defaultdict(list)
    for failure in failures:
        groups[failure.result.lower_precision, failure.kind.status].append(failure)
    clusters = []
    for members in groups.values():
        typical = sorted(each.result.relative_error for each in members)[len(members) // 2]
        telling = (each for each in members if each.result.relative_error >= typical)
        first = min(telling, key=lambda each: (len(each.case.calls), elements(each.call) < 24, elements(each.call)))
        clusters.append(Cluster.of(Example(first.case, first.result, notes=[OUT_OF_TIME]), members))
        clusters[-1].precision = first.result.lower_precision
    return clusters


def not_explained(failures: Iterable[Failure]) -> list[Cluster]:
    """By kin of operators and symptom, each group under its first case."""
    groups: dict[Hashable, list[Failure]] = defaultdict(list)
    for failure in failures:
        groups[get_operator(failure.call.op).kin, failure.kind._replace(tensor=None)].append(failure)
    note = f"{NOT_EXPLAINED}, and grouped by operator and symptom only: {OUT_OF_TIME}"
    return [Cluster.of(Example(each[0].case, each[0].result, notes=[note]), each) for each in groups.values()]


def finding_of(cluster: Cluster, *, explained: bool = True) -> Finding:
    example, members = cluster.example, cluster.members
    explanation, result = example.explanation, example.result
    ops = sorted({member.call.op for member in members})
    what = result.synopsis
    notes = [*example.notes, *[f"the cases are of {', '.join(ops)}"] * (len(ops) > 1)]
    if (kind := cluster.precision) and result.status is Status.WRONG:
        what = f"wrong values, put down to {MEANINGS[kind]}"
        notes.append(f"with --allow {kind} these cases do not fail, and those with a gross error are undecided")
    elif kind:
        what = f"imprecise, explained by {MEANINGS[kind]} (--allow {kind})"
    elif result.worst is not None:
        what = f"{result.status} {result_label(result.tensor or OUTPUT)}"
    where = ", ".join(ops) if len(ops) <= NAMED_OPERATORS else f"{len(ops)} operators"
    summary = f"{where}: {what[:200]}" + f"; needs {'; '.join(explanation.needs)}" * bool(explanation.needs)
    patterns = {repr(pattern): pattern for pattern in (rule.pattern() for rule in cluster.rules if rule.members)}
    worst = worst_of(member.result for member in members)
    return Finding(
        case=example.case.id,
        result=result,
        cases=len(members),
        summary=summary if explained else f"{NOT_EXPLAINED}: {summary}",
        needs=explanation.needs,
        irrelevant=explanation.irrelevant,
        notes=notes,
        patterns=list(patterns.values()) if example.settled or cluster.keeps_state else [],
        members=[member.result.case for member in members],
        worst_case=worst.case,
        worst_result=worst,
        explained=explained,
        precision=cluster.precision,
    )
