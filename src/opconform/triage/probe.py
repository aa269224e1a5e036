"""Experiments: does this case fail in the same way?"""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from opconform.cases.model import Case
from opconform.engine.child import Lost
from opconform.engine.messages import Errand, Refusal, Task
from opconform.engine.runner import Worker
from opconform.results.model import Result


class OutOfTime(Exception):
    pass


@dataclass
class Deadline:
    """Shared by the threads."""

    end: float
    #: So much time for starting workers does not count, so that a device that starts slowly gets the same findings.
    for_starts: float
    cancelled: bool = False


class Probe:
    """Runs experiments in one worker, which lives on for as long as it is sound."""

    def __init__(self, worker: Worker, deadline: Deadline, timeout: float) -> None:
        self.worker, self._deadline, self.timeout = worker, deadline, timeout
        #: Whether each case gets a new process, as a fault that keeps state needs.
        self.isolated = False
        self._earlier_starts = worker.start_seconds
        self._seen: dict[tuple[str, bool], Result] = {}

    def begin(self, timeout: float) -> None:
        """For a new piece of work."""
        self.timeout, self.isolated, self._seen = timeout, False, {}

    def seconds_left(self) -> float:
        starts = min(self.worker.start_seconds - self._earlier_starts, self._deadline.for_starts)
        return self._deadline.end + starts - time.monotonic()

    def check_time(self) -> None:
        if self._deadline.cancelled or self.seconds_left() < 0:
            raise OutOfTime

    def run(self, case: Case, *, fresh: bool = False) -> Result:
        """Raises `OutOfTime`, unless `fresh` is asked for: a confirmation is always worth its time."""
        key = case.id, fresh or self.isolated
        if key not in self._seen:
            if not fresh or self._deadline.cancelled:
                self.check_time()
            self._seen[key] = self.worker.check(Task.of(case), self.timeout, key[1])
        return self._seen[key]

    def errand(self, function: str, *args: Any, about: tuple[Case, Result]) -> Any:
        """One that may run the failing case in `about`. None if the errand fails."""
        try:
            answer = self.worker.run_errand(Errand(function, args, about=about), self.isolated)
        except Lost:
            return None
        return None if isinstance(answer, Refusal) else answer
