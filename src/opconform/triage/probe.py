"""Experiments: does this case fail in the same way?"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opconform.cases.model import Case
from opconform.engine.child import Lost
from opconform.engine.messages import Errand, Refusal, Task
from opconform.engine.pool import result_of_loss, time_scale
from opconform.engine.runner import Worker
from opconform.results.model import Result


class OutOfTime(Exception):
    pass


@dataclass
class Deadline:
    """Shared by the threads."""

    end: float
    cancelled: bool = False

    def check(self) -> None:
        if self.cancelled or time.monotonic() > self.end:
            raise OutOfTime


class Probe:
    """One worker, replaced whenever a case may have spoilt it."""

    def __init__(self, open_worker: Callable[[], Worker], deadline: Deadline) -> None:
        self._open_worker, self.deadline = open_worker, deadline
        #: Whether each case gets a new process, as a fault that keeps state needs.
        self.isolated = False
        self._child: Worker | None = None
        self._seen: dict[tuple[str, bool], Result] = {}

    def close(self) -> None:
        if self._child is not None:
            self._child.close()
        self._child = None

    def _worker(self, *, fresh: bool) -> Worker:
        if fresh:
            self.close()
        self._child = self._child or self._open_worker()
        return self._child

    def run(self, case: Case, *, fresh: bool = False) -> Result:
        """Raises `OutOfTime`, unless `fresh` is asked for: a confirmation is always worth its time."""
        key = case.id, fresh or self.isolated
        if key not in self._seen:
            if not fresh or self.deadline.cancelled:
                self.deadline.check()
            task = Task.of(case)
            try:
                self._seen[key], spent = self._worker(fresh=key[1]).ask([(task.payload, task.large)], time_scale(task))
            except Lost as lost:
                self._seen[key], spent = result_of_loss(case, lost), True
            if spent:
                self.close()
        return self._seen[key]

    def errand(self, function: str, *args: Any) -> Any:
        """In a new process. None if it fails."""
        try:
            answer = self._worker(fresh=True).ask(Errand(function, args))
        except Lost:
            answer = None
        self.close()
        return None if isinstance(answer, Refusal) else answer
