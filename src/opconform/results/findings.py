"""A distinct fault: an entry of `findings.json`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from opconform.results.harm import Harm, error_size
from opconform.results.migration import migrate
from opconform.results.model import Result, Status
from opconform.results.stored import Element, Spelled, validated

NOT_EXPLAINED = "not explained"

#: A list of rows.
Grid = list[list[Element | Spelled]]


@dataclass
class Picture:
    """One plane of the failing tensor, cropped around its worst element."""

    #: The index of the top left element in the whole tensor, and that tensor's shape.
    corner: list[int]
    shape: list[int]
    got: Grid
    expected: Grid
    #: Error over bound. An element is wrong if this is above 1.
    excess: Grid
    #: The case that it shows: the finding's, or a roomier one that fails in the same way.
    case: str | None = None


@dataclass
class Finding:
    #: The smallest line that still fails, and how it fails.
    case: str
    result: Result
    #: How many of the run's cases it explains.
    cases: int
    summary: str
    #: A script's path, relative to the results folder. None if no script showed the fault when it was tried.
    repro: str | None = None
    #: What experiments showed the failure to need, and not to need.
    needs: list[str] = field(default_factory=list)
    irrelevant: list[str] = field(default_factory=list)
    #: Where the wrong elements lie, and what they look like.
    where: str | None = None
    looks: str | None = None
    #: Limits of the above, such as a time budget that ran out.
    notes: list[str] = field(default_factory=list)
    picture: Picture | None = None
    #: Entries for an expectations file, without a reason, that together match every case that it explains.
    patterns: list[dict[str, Any]] = field(default_factory=list)
    #: The ids of the cases that it explains.
    members: list[str] = field(default_factory=list)
    #: The member with the largest error, and how it fails. Earlier releases stored neither.
    worst_case: str | None = None
    worst_result: Result | None = None
    #: If not, its cases only look alike: there was no time to test whether they have one cause.
    explained: bool = True
    #: The lower precision that is its cause, as `--allow` names it.
    precision: str | None = None
    #: The layers that made its calls, in the order in which they first ran.
    modules: list[str] = field(default_factory=list)
    #: The files beside its script that hold a program's real values, relative to the results folder.
    data: list[str] = field(default_factory=list)

    @property
    def harm(self) -> Harm:
        return min(Harm.of(each) for each in (self.result, self.worst_result) if each)

    @property
    def largest_error(self) -> float:
        return error_size(self.worst_result or self.result)

    def to_json(self) -> dict[str, Any]:
        results = {"result": self.result.to_json(), "worst_result": self.worst_result and self.worst_result.to_json()}
        return {**vars(self), **results, "picture": self.picture and vars(self.picture), "harm": str(self.harm)}


def findings_from_json(data: Any) -> list[Finding]:
    """Raises ValueError for anything that is no list of findings."""
    findings = validated(data, list[Finding])
    for finding in findings:
        migrate(finding.result)
        if finding.worst_result:
            migrate(finding.worst_result)
    return findings


def harm_order(finding: Finding) -> tuple[object, ...]:
    """Within one kind of harm, plain faults come before a lower precision, then larger errors, then more cases."""
    magnitude = round(math.log10(min(finding.largest_error, 1) or 1e-30))
    is_imprecise = finding.result.status is Status.IMPRECISE
    return finding.harm, is_imprecise, bool(finding.precision), not finding.explained, -magnitude, -finding.cases


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=harm_order)
