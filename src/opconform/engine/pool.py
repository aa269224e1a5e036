"""Spreads cases over worker processes. A kernel that crashes or hangs costs its own case and no other."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from opconform.cases.model import Case
from opconform.engine.child import TICK, Child, Lost
from opconform.engine.machine import available_memory, core_count
from opconform.engine.messages import Ready, Task
from opconform.engine.settings import Settings
from opconform.results.model import STRAY_CRASH, Result, Status
from opconform.specs.cost import LARGE_BYTES, format_bytes

#: A batch is about this much work, some 250 small cases.
BATCH_WORK = 8_000_000
#: The timeout is for this much work. It stretches for a case with more.
TIMEOUT_WORK = 2**29
MAX_DEFAULT_JOBS = 8
#: While every worker has this many cases in hand, the supervisor naps, and then reads many results at once.
NAP_BACKLOG, NAP_SECONDS, CASE_SECONDS = 3, 0.02, 0.0004


def default_jobs() -> int:
    return min(core_count(), MAX_DEFAULT_JOBS)


def time_scale(task: Task) -> float:
    return max(task.work / TIMEOUT_WORK, 1.0)


def result_of_loss(case: Case, lost: Lost) -> Result:
    if lost.in_reference:
        return Result.of(case, Status.INVALID, f"the CPU reference cannot run this case: {lost}")
    return Result.of(case, Status.TIMEOUT if lost.hung else Status.CRASH, str(lost))


@dataclass
class _Seat:
    """A place for a worker, and the cases that are that worker's to run. The first of them is the one running."""

    backend: str
    child: Child | None = None
    tasks: deque[Task] = field(default_factory=deque)
    sent: bool = False
    #: The last case that this worker finished.
    previous: Task | None = None
    #: Set while a case that crashed after others is run again alone.
    suspicion: Result | None = None

    def vacate(self) -> None:
        if self.child is not None:
            self.child.close()
        self.child, self.sent, self.previous = None, False, None


class Pool:
    """`backends` are the devices to share the cases among. Each gets at least one of the `jobs` workers."""

    def __init__(self, backends: Sequence[str], settings: Settings, jobs: int | None = None) -> None:
        self.backends, self.settings = list(backends), settings
        self.jobs = max(jobs or default_jobs(), len(backends))
        self._seats = [_Seat(backends[index % len(backends)]) for index in range(self.jobs)]
        self._ready = Ready()
        self._memory = 0

    def start(self) -> list[Ready]:
        """Start one worker for each device. Raises `BackendUnavailable`."""
        first = self._seats[: len(self.backends)]
        for seat in first:
            seat.child = seat.child or Child(seat.backend, self.settings)
        devices = [seat.child.wait_until_ready() for seat in first if seat.child]
        self._ready, self._memory = devices[0], self._memory or available_memory()  # before any leak
        return devices

    def release(self) -> None:
        for seat in self._seats:
            seat.vacate()

    def close(self) -> None:
        self.release()

    def open_worker(self, job: int, settings: Settings, *, bare: bool = False) -> Child:
        return Child(None if bare else self._seats[job].backend, settings)

    def localise(self, text: str) -> str:
        return text

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, tasks: Iterable[Task]) -> Iterator[Result]:
        """Results in the order in which they finish."""
        source = iter(tasks)
        waiting, watched = next(source, None), 0.0
        while waiting is not None or any(seat.tasks for seat in self._seats):
            while waiting is not None and self._need(waiting) > self._memory:
                yield self._too_large(waiting)
                waiting = next(source, None)
            for seat in self._seats:
                if not seat.tasks and waiting is not None and self._may_start(waiting, seat):
                    waiting = self._fill(seat, waiting, source)
                self._feed(seat)
            busy = {seat.child.connection: seat for seat in self._seats if seat.tasks and seat.child}
            if busy and all(seat.sent and len(seat.tasks) >= NAP_BACKLOG for seat in busy.values()):
                time.sleep(min(NAP_SECONDS, min(len(seat.tasks) for seat in busy.values()) * CASE_SECONDS))
            for connection in wait(list(busy), TICK) if busy else ():
                yield from self._collect(busy[connection])
            if time.monotonic() - watched > TICK:
                watched = time.monotonic()
                for seat in busy.values():
                    yield from self._collect(seat, watch=True)

    def _need(self, task: Task) -> int:
        if not task.large:
            return 0
        blocks_at_once = core_count() if task.working_bytes <= LARGE_BYTES else min(core_count(), 2)
        return int(task.tensor_bytes * self._ready.host_copies + task.working_bytes * blocks_at_once)

    def _too_large(self, task: Task) -> Result:
        reason = f"too large: it needs about {format_bytes(self._need(task))} of memory, and "
        return Result.of(
            task.case(), Status.SKIPPED, f"{reason}{format_bytes(self._memory)} are free", origin=task.origin
        )

    def _may_start(self, task: Task, seat: _Seat) -> bool:
        """A large case uses every core, so a device runs one at a time; all of them together must fit in memory."""
        running = [other for other in self._seats if other.tasks and other.tasks[0].large]
        if not task.large:
            return True
        if any(other.backend == seat.backend for other in running):
            return False
        return self._need(task) + sum(self._need(other.tasks[0]) for other in running) <= self._memory

    def _fill(self, seat: _Seat, first: Task, source: Iterator[Task]) -> Task | None:
        """Gives the seat a batch, and returns the task after it."""
        seat.tasks.append(first)
        work = first.work
        for task in source:
            work += task.work
            if first.large or task.large or work > BATCH_WORK:
                return task
            seat.tasks.append(task)
        return None

    def _feed(self, seat: _Seat) -> None:
        if seat.tasks and seat.child is None:
            seat.child = Child(seat.backend, self.settings)
        if seat.tasks and seat.child and seat.child.ready and not seat.sent:
            seat.child.send([(task.payload, task.large) for task in seat.tasks])
            seat.sent = True

    def _collect(self, seat: _Seat, *, watch: bool = False) -> Iterator[Result]:
        try:
            while seat.child is not None and seat.tasks and seat.child.has_message():
                if message := seat.child.receive():
                    yield from self._take(seat, *message)
            if watch and seat.child is not None and seat.tasks:
                seat.child.watch(time_scale(seat.tasks[0]))
        except Lost as lost:
            yield from self._recover(seat, lost)

    def _take(self, seat: _Seat, result: Result, spent: bool) -> Iterator[Result]:
        if spent and seat.previous is not None and result.status in (Status.SKIPPED, Status.INVALID):
            # The reference ran out of memory, or died. A kernel that leaks can cause that, so try a fresh worker.
            seat.vacate()
        else:
            yield from self._finish(seat, result, spent)

    def _finish(self, seat: _Seat, result: Result, spent: bool) -> Iterator[Result]:
        assert seat.child is not None
        seat.previous = seat.tasks.popleft()
        seat.sent = bool(seat.tasks)
        result.origin, result.worker = seat.previous.origin, seat.child.name
        suspicion, seat.suspicion = seat.suspicion, None
        if spent:
            seat.vacate()
        if suspicion is not None and not result.status.fails and result.status is not Status.INVALID:
            yield suspicion
        yield result

    def _recover(self, seat: _Seat, lost: Lost) -> Iterator[Result]:
        assert seat.child is not None
        case = seat.tasks[0].case()
        if seat.previous is None or (lost.hung and not lost.in_reference):
            yield from self._finish(seat, result_of_loss(case, lost), spent=True)
            return
        # An earlier case may have spoilt the process. If this one passes alone, the crash is put down to the pair.
        pair = Case((*seat.previous.case().calls, *case.calls))
        reason = f"{lost}\n{STRAY_CRASH}"
        seat.suspicion = Result.of(pair, Status.CRASH, reason, origin=seat.tasks[0].origin, worker=seat.child.name)
        seat.vacate()
