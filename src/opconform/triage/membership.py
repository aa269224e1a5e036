"""Tests whether a case fails for the reason that a small example does."""

from __future__ import annotations

from typing import Any

from opconform.cases.model import Case
from opconform.declaration.features import (
    DATA,
    DTYPE,
    LAYOUT,
    default_of,
    extents,
    features,
    optional_tensors,
    options,
    other_dtypes,
)
from opconform.declaration.params import REQUIRED
from opconform.results.model import Status
from opconform.triage.clusters import Failure, Rule
from opconform.triage.explain import Cure
from opconform.triage.probe import Probe
from opconform.triage.shrink import vary
from opconform.triage.ways import Way

#: A plain fault's error in the wider dtype is at least this share of its error in the narrower.
LIKE_SIZE = 1 / 4


def belongs(probe: Probe, rule: Rule, failure: Failure) -> bool:
    """It must stop failing without what the example needs. Where it goes on, `failure.rest` is what is left of it.

    If the example needs nothing unusual, or the case meets only some of its needs, the case must go on failing without
    all else that is unusual about it.
    """
    now = failure.current
    case, way = Case((now.call,)), Way(now.result)
    if now.may_need_history and not way.persists(probe.run(case)):
        return False
    for cure in sorted(rule.example.explanation.cures, key=lambda each: each.strength):
        if (cured := vary(case, _changes(cure, rule, now))) is None or cured == case:
            continue
        result = probe.run(cured)
        if way.is_gone(result):
            if rule.example.explanation.fits(now.features):
                return True
            break
        if way.persists(result):
            failure.rest, failure.presumed = Failure(result, cured), failure.presumed or rule
            return False
    # An exception's words already tell its cause.
    return now.kind.status is Status.ERROR or way.persists(probe.run(_plainest(case, rule)))


def _changes(cure: Cure, rule: Rule, failure: Failure) -> dict[str, Any]:
    sizes, limits = extents(failure.call), extents(rule.example.case.last)
    if cure.name in sizes and sizes[cure.name] <= cure.value < limits.get(cure.name, 0):
        # The limit is on a product of sizes, which the example has on this one axis.
        return {name: min(size, limits.get(name, size)) for name, size in sizes.items()}
    return {cure.name: cure.value}


def _plainest(case: Case, rule: Rule) -> Case:
    call, example = case.last, features(rule.example.case.last)
    plain: dict[str, Any] = {DTYPE: example[DTYPE]}
    plain |= {name: dtypes[0] for name, dtypes in other_dtypes(call).items()}
    for name in call.all_tensors:
        plain |= {name + LAYOUT: "contiguous", name + DATA: None}
    plain |= {name: default_of(call, name) for name in (*options(call), *optional_tensors(call))}
    for name, value in plain.items():
        if value is not REQUIRED and name not in rule.example.explanation.conditions:
            case = vary(case, {name: value}) or case
    return case


def plain_twin(probe: Probe, failure: Failure) -> Failure | None:
    """A plain fault's small errors can pass for a lower precision. Then a wider dtype shows them too."""
    way, least_error = Way(failure.result), LIKE_SIZE * failure.result.relative_error
    for dtype in ("f64",) if failure.call.dtype == "f32" else ("f32", "f64"):
        if (twin := vary(Case((failure.call,)), {DTYPE: dtype})) is None:
            break
        result = probe.run(twin)
        if not (way.persists(result) and result.relative_error >= least_error):
            break
        if result.status is Status.WRONG:
            return Failure(result, twin)
    return None
