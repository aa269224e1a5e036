"""Tests whether a worker still computes after a case went badly. Runs in the worker.

CUDA repeats an error on every later call, and torch_npu's queue drops every later launch in silence. Either would be
blamed on the cases that follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from opconform.backends import clock
from opconform.backends.base import Backend
from opconform.cases.model import Call, Case
from opconform.declaration.cost import call_cost
from opconform.declaration.features import plain_call
from opconform.engine.check import check_case
from opconform.engine.referees import referee_for
from opconform.engine.settings import CheckSettings
from opconform.engine.threads import use_threads
from opconform.results.error_text import cause
from opconform.results.model import OF_VALUES, Result, Status

#: Once the plain calls of so many operators have failed in new workers, the backend is taken to pass nothing.
HOPELESS = 2
#: A result of so many elements is unlikely to be right by luck, as when an allocator hands back a copy of it.
TELLING_ELEMENTS = 512
#: A telling canary that is this little work is not replaced by a cheaper one. A heavy case is no canary.
CHEAP_WORK, HEAVY_WORK = 40_000, 1_000_000
#: Garbage is further off than this share of the largest value.
SLOPPY_ERROR = 0.02


class _Canary(NamedTuple):
    """A case that passed. The least of them is the best."""

    missing_elements: int
    work: int
    case: Case


class Soundness:
    def __init__(self, backend: Backend, settings: CheckSettings) -> None:
        self._backend, self._settings = backend, replace(settings, repeat=1)
        self._canaries: dict[str, _Canary] = {}
        self._without_plain_call: set[str] = set()
        self._doubt: tuple[Case, Result] | None = None
        self._seed = settings.seed

    def note(self, case: Case, result: Result, *, troubled: bool) -> None:
        """`troubled` says that the backend raised or gave a wrong result."""
        self._doubt = (case, result) if troubled else None
        call, best = case.last, self._canaries.get(case.last.op)
        if result.status is not Status.PASS or (best is not None and best[:2] < (0, CHEAP_WORK)):
            return
        cost, elements = call_cost(call), math.prod(call.output_shape or (0,))
        is_random = all(tensor.fill is None for tensor in call.all_tensors.values())  # garbage can pass for NaN
        if (
            elements
            and is_random
            and len(case.calls) == call.repeat == 1
            and not call.rejects
            and cost.work < HEAVY_WORK
        ):
            canary = _Canary(max(TELLING_ELEMENTS - elements, 0), cost.work, case)
            self._canaries[call.op] = canary if best is None or canary[:2] < best[:2] else best

    def holds(self, plain_calls: Mapping[str, Case | None], upcoming: Case | None = None) -> bool:
        """`plain_calls` has, by operator, a plain call that passed in a new worker, or None where it did not."""
        if self._doubt is None:
            return True
        case, result = self._doubt
        use_threads(large=False)
        if not (_on_the_clock(self._backend.is_sound) and self._is_repeatable(case, result)):
            return False
        # No valid call can be made of a rejected one, so the next valid case stands in for it.
        model = next((each.last for each in (case, upcoming) if each and not each.last.rejects), None)
        if model is None and not self._canaries:
            return True  # the doubt stays
        self._doubt = None
        return self._kernels_work(model or case.last, plain_calls)

    def _is_repeatable(self, case: Case, result: Result) -> bool:
        """Without a canary of its operator, an exception must at least come again."""
        is_large = any(call_cost(call).large for call in case.calls)
        if case.last.op in self._canaries or result.symptom is not None or is_large:
            return True
        again = self._check(case)
        return again.status is result.status and cause(again.message) == cause(result.message)

    def _kernels_work(self, model: Call, plain_calls: Mapping[str, Case | None]) -> bool:
        op = model.op
        if not (op in self._canaries or op in plain_calls or op in self._without_plain_call or model.rejects):
            self._without_plain_call.add(op)
            plain = Case((plain_call(model),))
            self.note(plain, self._check(plain), troubled=False)
        if canary := (self._canaries[op].case if op in self._canaries else plain_calls.get(op)):
            return self._still_passes(canary)
        if self._canaries:
            return self._still_passes(min(self._canaries.values(), key=lambda each: each[:2]).case)
        # Nothing has passed here. Only a new worker can show whether anything would.
        return op in plain_calls or list(plain_calls.values()).count(None) >= HOPELESS

    def _still_passes(self, canary: Case) -> bool:
        """On new data, since stale memory may hold the last answer. A sloppy kernel may not quite pass on those."""
        self._seed += 1
        result = check_case(canary, self._backend, replace(self._settings, seed=self._seed), referee_for)
        is_close = result.symptom in OF_VALUES and result.relative_error < SLOPPY_ERROR
        return is_close or result.status in (Status.PASS, Status.UNDECIDED)

    def _check(self, case: Case) -> Result:
        return check_case(case, self._backend, self._settings, referee_for)


def _on_the_clock(test: Callable[[], bool]) -> bool:
    clock.start()
    try:
        return test()
    except Exception:
        return False
    finally:
        clock.stop()
