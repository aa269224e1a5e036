"""A worker's side of the self-test: runs kernels of the library on a batch of cases."""

from __future__ import annotations

import pickle
from dataclasses import replace
from functools import lru_cache

from opconform.cases.model import Call
from opconform.engine.check import check_case
from opconform.engine.dirt import keep_freed_memory
from opconform.engine.judge import Judge
from opconform.engine.referee import Prepared, Referee
from opconform.engine.settings import CheckSettings
from opconform.faults.backend import VariantBackend
from opconform.faults.library import get_variant
from opconform.operators.invocation import Invocation
from opconform.results.model import Result, Status

WRONG_VALUE = (Status.WRONG, Status.IMPRECISE)


@lru_cache(maxsize=512)  # room for all the alternatives, since each case goes through them in turn
def _backend(name: str) -> VariantBackend:
    """Kept between batches, as a device's state would be."""
    keep_freed_memory()
    return VariantBackend(get_variant(name))


def first_catch(settings: CheckSettings, name: str, payloads: list[bytes]) -> Result | None:
    """The first case on which the fault gives a wrong value and its repaired self passes. An exception is no catch."""
    repaired = VariantBackend(replace(get_variant(name), implementation=Invocation.correct))
    for case in map(pickle.loads, payloads):
        result = check_case(case, _backend(name), settings)
        if result.status in WRONG_VALUE and not check_case(case, repaired, settings).status.fails:
            return result
    return None


class _Remembering(Referee):
    """For one case on several kernels, which share its inputs and its reference."""

    def __init__(self) -> None:
        self._calls: dict[int, tuple[Prepared, Judge]] = {}

    def for_operator(self, op: str) -> Referee:
        return self

    def prepare(self, call: Call, position: int, settings: CheckSettings, large: bool) -> Prepared:
        if position not in self._calls:
            self._calls[position] = super().prepare(call, position, settings, large), self._judge
        prepared, self._judge = self._calls[position]
        return prepared


def try_alternatives(settings: CheckSettings, names: list[str], payloads: list[bytes]) -> list[tuple[str, Result]]:
    """Every result."""
    results = []
    for case in map(pickle.loads, payloads):
        referee = _Remembering()
        for name in names:
            backend = _backend(name)
            if case.last.op in backend.variant.ops:
                results.append((name, check_case(case, backend, replace(settings, repeat=1), referee.for_operator)))
    return results
