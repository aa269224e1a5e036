"""Workers that have no failures of their own to examine take a share of another's experiments."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from queue import SimpleQueue

from opconform.cases.model import Case
from opconform.engine.messages import Answer, Task
from opconform.engine.runner import ExperimentWorker
from opconform.errors import BackendUnavailable
from opconform.results.model import Result, Status
from opconform.triage.probe import Deadline, Item, OutOfTime, Probe

#: Work that takes one worker less than this is not worth sharing.
WORTH_SHARING_SECONDS = 2.0
#: About so many experiments shrink or explain a case.
USUAL_EXPERIMENTS = 64


class Crew:
    def __init__(self, workers: Iterable[ExperimentWorker], deadline: Deadline, timeout: float) -> None:
        self.members = [Member(self, worker, deadline, timeout) for worker in workers]
        #: Held for a large case, since several together could exhaust the memory.
        self.large_case = threading.Lock()
        self._busy: set[Member] = set()
        self._lock = threading.Lock()

    def engage(self, wanted: Callable[[Member], bool], most: int) -> list[Member]:
        """Idle members, which are then busy until they are released."""
        with self._lock:
            engaged = [each for each in self.members if each not in self._busy and wanted(each)][:most]
            self._busy.update(engaged)
        return engaged

    def release(self, member: Member) -> None:
        with self._lock:
            self._busy.remove(member)

    def dismiss(self, member: Member) -> None:
        """For good, since its device refuses it or its machine is gone."""
        with self._lock:
            self.members.remove(member)


class Member(Probe):
    def __init__(self, crew: Crew, worker: ExperimentWorker, deadline: Deadline, timeout: float) -> None:
        super().__init__(worker, deadline, timeout)
        self._crew = crew
        #: The seconds that its last experiments took each, and that its slowest start took.
        self._pace = self._longest_start = 0.0

    def _check(self, task: Task, fresh: bool) -> Result:
        with self._crew.large_case if task.large else nullcontext():
            began, starts = time.monotonic(), self.worker.start_seconds
            result = super()._check(task, fresh)
        start = self.worker.start_seconds - starts
        self._pace = (self._pace + time.monotonic() - began - start) / 2
        self._longest_start = max(self._longest_start, start)
        return result

    def map(self, work: Callable[[Probe, Item], Answer], items: Sequence[Item], share: int) -> Iterator[Answer]:
        with self._helpers(len(items)) as helpers:
            if helpers:
                yield from self._map_with(helpers, work, items[: share * (1 + len(helpers))])
            else:
                yield from super().map(work, items, share)

    def prepare(self, search: Callable[[Probe], object]) -> None:
        """A search picks each experiment by the earlier results, and most experiments show nothing.

        So it is rehearsed as if none of the missing ones did. Those run side by side, and it is rehearsed again.
        """
        with suppress(OutOfTime):  # the search itself still gets as far as the results go
            while self._run_ahead(search):
                pass

    def _run_ahead(self, search: Callable[[Probe], object]) -> bool:
        """Returns whether another round may save time."""
        with self._helpers(USUAL_EXPERIMENTS) as helpers:
            if not helpers:
                return False
            began = time.monotonic()
            cases = _Rehearsal(self, 1 + len(helpers)).missing_for(search)
            is_cheap = time.monotonic() - began < self._pace * len(helpers) / 2
            for case, result in zip(cases, list(self._map_with(helpers, Probe.run, cases))):
                self.seen[case.id, False] = result
        return bool(cases) and is_cheap

    @contextmanager
    def _helpers(self, experiments: int) -> Iterator[list[Member]]:
        """A worker that may have yet to start joins only if the work would take longer than that."""
        seconds = 0 if self.isolated else self._pace * experiments

        def is_of_use(other: Member) -> bool:
            return (other._pace > 0 or seconds > self._longest_start) and other.seconds_left() > 0

        helpers = self._crew.engage(is_of_use, experiments - 1) if seconds > WORTH_SHARING_SECONDS else []
        starts = {each: each.worker.start_seconds for each in (self, *helpers)}
        try:
            for helper in helpers:
                helper.begin(self.timeout)
            yield helpers
        finally:
            waits = {each: each.worker.start_seconds - earlier for each, earlier in starts.items()}
            self.others_starts += max(waits.values()) - waits[self]
            for helper in helpers:
                self._crew.release(helper)

    def _map_with(
        self, helpers: list[Member], work: Callable[[Probe, Item], Answer], items: Sequence[Item]
    ) -> Iterator[Answer]:
        """A helper that cannot go on leaves its item to the others."""
        free: SimpleQueue[Member] = SimpleQueue()
        for member in (self, *helpers):
            free.put(member)

        def attempt(item: Item) -> Answer:
            while True:
                member, goes_on = free.get(), True
                try:
                    return work(member, item)
                except (OutOfTime, BackendUnavailable) as error:
                    if goes_on := member is self:
                        raise
                    if isinstance(error, BackendUnavailable):
                        self._crew.dismiss(member)
                finally:
                    if goes_on:
                        free.put(member)

        with ThreadPoolExecutor(1 + len(helpers)) as threads:
            yield from threads.map(attempt, items)


class _Enough(Exception):
    """A rehearsal has found an experiment for every worker."""


class _Rehearsal(Probe):
    """Runs nothing, and notes the cases of which `lead` has no result yet."""

    def __init__(self, lead: Probe, most: int) -> None:
        super().__init__(lead.worker, lead.deadline, lead.timeout)
        self.seen, self._most = lead.seen, most
        self._missing: dict[Case, None] = {}

    def run(self, case: Case, *, fresh: bool = False) -> Result:
        if result := self.seen.get((case.id, fresh)):
            return result
        if not fresh:
            self._missing[case] = None
        if len(self._missing) == self._most:
            raise _Enough
        return Result.of(case, Status.SKIPPED)

    def missing_for(self, search: Callable[[Probe], object]) -> list[Case]:
        with suppress(_Enough):
            search(self)
        return list(self._missing)
