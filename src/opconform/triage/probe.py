"""Experiments: does this case fail in the same way?"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from opconform.cases.model import Case
from opconform.engine.messages import Answer, RequestFailed, Task, WorkerRequest
from opconform.engine.process import ProcessLost
from opconform.engine.runner import ExperimentWorker
from opconform.results.model import Result

Item = TypeVar("Item")


class OutOfTime(Exception):
    """The time for shrinking is used up."""


@dataclass
class Deadline:
    """When the experiments must end. All threads share one."""

    end: float
    #: So much time for starting workers does not count, so that a device that starts slowly gets the same findings.
    for_starts: float
    cancelled: bool = False


class Probe:
    """Runs experiments in one worker, which lives on for as long as it is sound."""

    def __init__(self, worker: ExperimentWorker, deadline: Deadline, timeout: float) -> None:
        self.worker, self.deadline, self.timeout = worker, deadline, timeout
        #: Whether each case gets a new process, as a fault that keeps state needs.
        self.isolated = False
        self._earlier_starts = worker.start_seconds
        #: The time that it has waited for other workers to start.
        self.others_starts = 0.0
        #: Results by the case's id, and by whether it had a new process.
        self.seen: dict[tuple[str, bool], Result] = {}

    def begin(self, timeout: float) -> None:
        """Starts a new piece of work, and forgets the results of the last."""
        self.timeout, self.isolated, self.seen = timeout, False, {}

    def seconds_left(self) -> float:
        starts = min(self.worker.start_seconds - self._earlier_starts + self.others_starts, self.deadline.for_starts)
        return self.deadline.end + starts - time.monotonic()

    def check_time(self) -> None:
        if self.deadline.cancelled or self.seconds_left() < 0:
            raise OutOfTime

    def run(self, case: Case, *, fresh: bool = False) -> Result:
        """Raises `OutOfTime`, unless `fresh` is asked for: a confirmation is always worth its time."""
        key = case.id, fresh or self.isolated
        if key not in self.seen:
            if not fresh or self.deadline.cancelled:
                self.check_time()
            self.seen[key] = self._check(Task.of(case), key[1])
        return self.seen[key]

    def _check(self, task: Task, fresh: bool) -> Result:
        return self.worker.check(task, self.timeout, fresh)

    def map(self, work: Callable[[Probe, Item], Answer], items: Sequence[Item], share: int) -> Iterator[Answer]:
        """The answers for the first items, in order: `share` of them for each worker that takes part."""
        return (work(self, item) for item in items[:share])

    def prepare(self, search: Callable[[Probe], object]) -> None:
        """Where other workers can help, they run the experiments that `search` is about to ask for."""

    def ask(self, request: WorkerRequest[Answer], case: Case, result: Result) -> Answer | None:
        """For a request that may run `case`, which fails with `result`. Returns None if there is no answer."""
        try:
            return self.worker.investigate(request, (case, result), self.isolated)
        except (ProcessLost, RequestFailed):
            return None
