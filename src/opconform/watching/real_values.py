"""A worker's side of watching: the work on a call's saved values that needs torch."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from opconform.capturing.values import Range
from opconform.cases.model import Call, Case, Fill, TensorSpec, with_tensors
from opconform.cases.names import GRADIENT
from opconform.declaration.calls import replace_call
from opconform.declaration.cost import call_cost
from opconform.declaration.registry import get_operator
from opconform.engine.referees import referee_for
from opconform.engine.settings import CheckSettings
from opconform.engine.threads import use_threads
from opconform.engine.verdict import Stop
from opconform.errors import CaseError
from opconform.results.model import Result, Status
from opconform.tensors.buffers import make_tensor


def judge_results(call: Call, results: Mapping[str, TensorSpec], settings: CheckSettings) -> Result:
    referee, large = referee_for(call.op), call_cost(call).large
    use_threads(large)
    try:
        referee.prepare(call, 0, settings, large)
        verdict = referee.verdict({name: make_tensor(spec, 0).values for name, spec in results.items()})
    except Stop as stop:
        verdict = stop.verdict
    finally:
        referee.release()
    closeness = round(verdict.closeness or 0, 3) if verdict.status is Status.PASS else None
    return verdict.about(Case((call,)), closeness=closeness)


def lookalikes(call: Call) -> list[Case]:
    """The call on data of the same ranges, and on data of the same means and spreads."""
    by_range, by_moments = {}, {}
    for name, spec in call.all_tensors.items():
        if spec.fill is None or spec.fill.kind != "data":
            continue
        values, seen = make_tensor(spec, 0).values, Range()
        seen.add(values)
        fill = seen.fill(spec.dtype)
        if name in call.tensors:
            fill = get_operator(call.op).recorded_fill(name, fill, call.args)
        by_range[name] = by_moments[name] = fill
        if fill is not None and fill.kind == "uniform" and not seen.non_finite and seen.low < 0:
            wide = values.double()
            by_moments[name] = Fill("normal", (float(f"{wide.mean():.4g}"), float(f"{wide.std():.2g}")))
    cases = []
    for fills in (by_range, by_moments):
        with suppress(CaseError):
            cases.append(Case((_filled(call, fills),)))
    return list(dict.fromkeys(cases))


def _filled(call: Call, fills: Mapping[str, Fill | None]) -> Call:
    tensors = {name: replace(spec, fill=fills[name]) for name, spec in call.tensors.items() if name in fills}
    grad = call.grad and replace(call.grad, fill=fills.get(next(iter(call.incoming.values()), GRADIENT)))
    return replace_call(call, with_tensors(call.args, tensors), grad=grad)
