"""Tests whether a worker still computes after a case went badly. Runs in the worker.

CUDA repeats an error on every later call, and torch_npu's queue drops every later launch in silence. Either would be
blamed on the cases that follow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from opconform.backends import clock
from opconform.backends.base import Backend
from opconform.cases.model import Case
from opconform.engine.check import check_case
from opconform.engine.referees import referee_for
from opconform.engine.settings import Settings
from opconform.engine.threads import use_threads
from opconform.results.error_text import cause
from opconform.results.model import Result, Status
from opconform.specs.cost import call_cost
from opconform.specs.features import plain_call

#: Once the plain calls of so many operators have failed in new workers, the backend is taken to pass nothing.
HOPELESS = 2
#: A canary is looked for among an operator's passes until it is this little work.
CHEAP_WORK = 32_000
#: Fewer results than this could be right by luck.
TELLING_ELEMENTS = 2


class Soundness:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend, self._settings = backend, replace(settings, repeat=1)
        #: For each operator, the cheapest case that passed here, and its work.
        self._canaries: dict[str, tuple[int, Case]] = {}
        self._without_plain_call: set[str] = set()
        self._doubt: tuple[Case, Result] | None = None

    def note(self, case: Case, result: Result, *, troubled: bool) -> None:
        """`troubled` says that the backend raised or gave a wrong result."""
        self._doubt = (case, result) if troubled else None
        call, work = case.last, self._canaries.get(case.last.op, (math.inf,))[0]
        if result.status is Status.PASS and work > CHEAP_WORK and len(case.calls) == call.repeat == 1:
            cost = call_cost(call)
            is_telling = not call.rejects and math.prod(call.output_shape or (0,)) >= TELLING_ELEMENTS
            if is_telling and not cost.large and cost.work < work:
                self._canaries[call.op] = cost.work, case

    def holds(self, trials: Mapping[str, Case | None]) -> bool:
        """`trials` has, by operator, a plain call that passed in a new worker, or None where it did not."""
        if self._doubt is None:
            return True
        (case, result), self._doubt = self._doubt, None
        use_threads(large=False)
        return _on_the_clock(self._backend.is_sound) and self._kernels_work(case, result, trials)

    def _kernels_work(self, case: Case, result: Result, trials: Mapping[str, Case | None]) -> bool:
        op = case.last.op
        if op not in self._canaries and op not in trials and op not in self._without_plain_call:
            self._without_plain_call.add(op)
            plain = Case((plain_call(case.last),))
            self.note(plain, self._check(plain), troubled=False)
        if canary := (self._canaries[op][1] if op in self._canaries else trials.get(op)):
            return self._check(canary).status is Status.PASS
        if result.symptom is None and not self._raises_again(case, result):
            return False
        if self._canaries:
            return self._check(min(self._canaries.values(), key=lambda each: each[0])[1]).status is Status.PASS
        # Nothing has passed here. Only a new worker can show whether anything would.
        return op in trials or list(trials.values()).count(None) >= HOPELESS or case.last.rejects

    def _raises_again(self, case: Case, result: Result) -> bool:
        if any(call_cost(call).large for call in case.calls):
            return True
        again = self._check(case)
        return again.status is result.status and cause(again.reason or "") == cause(result.reason or "")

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
