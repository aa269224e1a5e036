"""Spreads cases over worker processes. A kernel that crashes or hangs costs its own case and no other."""

from __future__ import annotations

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from opconform.declaration.cost import LARGE_BYTES, format_bytes
from opconform.engine.case_worker import CaseWorker
from opconform.engine.cutoff import Cutoff
from opconform.engine.device import Device
from opconform.engine.machine import available_memory, core_count, large_case_threads
from opconform.engine.messages import Ready, Task
from opconform.engine.settings import CheckSettings
from opconform.engine.worker_process import TICK
from opconform.results.model import Result, Status

#: A batch is about this much work, some 250 small cases.
BATCH_WORK = 8_000_000
MAX_DEFAULT_JOBS = 8
#: While every worker has this many cases in hand, the supervisor naps, and then reads many results at once.
NAP_BACKLOG, NAP_SECONDS, CASE_SECONDS = 3, 0.02, 0.0004
#: A kernel that had run this long when it was cut off may be hanging.
LONG_RUNNING = 1.0


def default_jobs() -> int:
    return min(core_count(), MAX_DEFAULT_JOBS)


class WorkerPool:
    """`backends` are the devices to share the cases among. Each gets at least one of the `jobs` workers."""

    def __init__(
        self,
        backends: Sequence[str],
        settings: CheckSettings,
        jobs: int | None = None,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.backends, self.settings, self._warn = list(backends), settings, warn
        #: Cases that were handed out, and came back because their worker had to leave.
        self._backlog: deque[Task] = deque()
        devices = [Device(backend, self._backlog, warn) for backend in backends]
        count = max(jobs or default_jobs(), len(backends))
        self._workers = [CaseWorker(devices[index % len(devices)], settings) for index in range(count)]
        for worker in self._workers:
            worker.device.workers.append(worker)
        self._ready = Ready()
        self._memory = 0
        #: The most cases in a batch, once the last ones of a run are being shared.
        self._batch_limit = math.inf

    def start(self) -> list[Ready]:
        """Start one worker for each device. Raises `BackendUnavailable`."""
        first = [worker for worker in self._workers if worker is worker.device.workers[0]]
        for worker in first:
            worker.start()
        devices = [worker.wait_until_ready() for worker in first]
        self._ready, self._memory = devices[0], self._memory or available_memory()  # before any leak
        return devices

    def workers(self) -> list[CaseWorker]:
        workers = (worker for worker in self._workers if worker in worker.device.workers)
        return sorted(workers, key=lambda worker: worker.process is None)

    def release(self) -> None:
        for worker in self._workers:
            worker.stop()

    def close(self) -> None:
        """For good, even if another thread has more requests."""
        for worker in self._workers:
            worker.close()

    def localise(self, text: str) -> str:
        return text

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(self, tasks: Iterable[Task], cutoff: Cutoff | None = None) -> Iterator[Result]:
        """Results in the order in which they finish."""
        cutoff = cutoff or Cutoff()
        self._backlog.clear()
        self._batch_limit = math.inf
        try:
            for result in self._results(iter(tasks), cutoff):
                yield result
                if cutoff.is_stopped:
                    return
        finally:
            for worker in self._workers:
                worker.abandon()

    def _results(self, source: Iterator[Task], cutoff: Cutoff) -> Iterator[Result]:
        watched = 0.0
        while self._peek(source, cutoff) or any(worker.tasks for worker in self._workers):
            if cutoff.must_interrupt():
                self._warn_of_long_runners()
                return
            while (task := self._peek(source, cutoff)) and self._need(task) > self._memory:
                yield self._too_large(self._backlog.popleft())
            for worker in self.workers():
                if not worker.tasks:
                    self._fill(worker, source, cutoff)
                elif not worker.sent:
                    worker.keep_only(cutoff.admits)
                    self._share(worker)
                worker.feed()
            busy: dict[Any, CaseWorker] = {
                worker.process.connection: worker for worker in self._workers if worker.tasks and worker.process
            }
            if busy and all(worker.sent and len(worker.tasks) >= NAP_BACKLOG for worker in busy.values()):
                time.sleep(min(NAP_SECONDS, min(len(worker.tasks) for worker in busy.values()) * CASE_SECONDS))
            if busy:
                for connection in wait(list(busy), TICK):
                    yield from busy[connection].collect()
            if time.monotonic() - watched > TICK:
                watched = time.monotonic()
                for worker in busy.values():
                    yield from worker.collect(watch=True)

    def _peek(self, source: Iterator[Task], cutoff: Cutoff) -> Task | None:
        """The next case to hand out, which is then the first of the backlog."""
        while not cutoff.is_over():
            if not self._backlog:
                self._backlog.extend(itertools.islice(source, 1))
            if not self._backlog or cutoff.admits(self._backlog[0]):
                return self._backlog[0] if self._backlog else None
            self._backlog.popleft()
        return None

    def _share(self, worker: CaseWorker) -> None:
        """A batch's size is a guess. On a slow device, a short run would otherwise go to one worker."""
        if worker.is_slow and not self._backlog and (idle := sum(not each.tasks for each in self.workers())):
            given = [worker.tasks.pop() for _ in range(len(worker.tasks) * idle // (idle + 1))]
            self._backlog.extend(reversed(given))
            self._batch_limit = math.ceil(len(given) / idle)

    def _warn_of_long_runners(self) -> None:
        for worker in self._workers:
            if worker.tasks and worker.process and (seconds := worker.process.kernel_seconds()) > LONG_RUNNING:
                self._warn(
                    f"{worker.tasks[0].case()} had run for {seconds:.0f} s when the time was up, and is left out"
                )

    def _need(self, task: Task) -> int:
        if not task.large:
            return 0
        threads = large_case_threads()
        blocks_at_once = threads if task.working_bytes <= LARGE_BYTES else min(threads, 2)
        return int(task.tensor_bytes * self._ready.host_copies + task.working_bytes * blocks_at_once)

    def _too_large(self, task: Task) -> Result:
        reason = f"too large: it needs about {format_bytes(self._need(task))} of memory, and "
        return Result.of(
            task.case(), Status.SKIPPED, f"{reason}{format_bytes(self._memory)} are free", origin=task.origin
        )

    def _may_start(self, task: Task, worker: CaseWorker) -> bool:
        """A large case uses many cores, so a device runs one at a time; all of them together must fit in memory."""
        if not task.large:
            return True
        running = [other for other in self._workers if other.tasks and other.tasks[0].large]
        if any(other.device is worker.device for other in running):
            return False
        return self._need(task) + sum(self._need(other.tasks[0]) for other in running) <= self._memory

    def _fill(self, worker: CaseWorker, source: Iterator[Task], cutoff: Cutoff) -> None:
        first = self._peek(source, cutoff)
        if first is None or not self._may_start(first, worker):
            return
        worker.tasks.append(self._backlog.popleft())
        work = first.work
        while not first.large and (task := self._peek(source, cutoff)) and not task.large:
            if (work := work + task.work) > BATCH_WORK or len(worker.tasks) >= self._batch_limit:
                return
            worker.tasks.append(self._backlog.popleft())
