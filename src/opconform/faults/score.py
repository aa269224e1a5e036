"""The supervisor's side of the self-test: the faults that cases catch, and the correct kernels that they fail."""

from __future__ import annotations

import heapq
import itertools
import queue
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from opconform.cases.model import Case
from opconform.engine.messages import Answer, RequestFailed, Task, WorkerRequest
from opconform.engine.process import ProcessLost
from opconform.engine.settings import CheckSettings
from opconform.engine.supervision import SupervisedWorker
from opconform.errors import UsageError
from opconform.faults.requests import CatchFault, LibraryKernel, ListKernels, TryAlternatives
from opconform.results.model import Result

BATCH = 50
Item = TypeVar("Item")


def _batches(tasks: Iterable[Task]) -> Iterator[list[bytes]]:
    payloads = (task.payload for task in tasks)
    while batch := list(itertools.islice(payloads, BATCH)):
        yield batch


def _ask(worker: SupervisedWorker, request: WorkerRequest[Answer]) -> Answer:
    try:
        return worker.ask(request, scale=10)
    except ProcessLost as lost:
        raise UsageError(f"a case stopped the self-test ({lost}); `opconform run` can tell which") from None
    except RequestFailed as error:
        raise UsageError(f"the self-test failed: {error}") from None


class Scorer:
    def __init__(self, settings: CheckSettings, jobs: int) -> None:
        self._jobs = jobs
        self._workers = [SupervisedWorker(None, settings) for _ in range(jobs)]
        self._idle: queue.SimpleQueue[SupervisedWorker] = queue.SimpleQueue()
        for worker in self._workers:
            worker.start()
            self._idle.put(worker)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _map(self, function: Callable[[SupervisedWorker, Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
        """In order of completion. `items` may be endless."""

        def work(item: Item) -> Answer:
            worker = self._idle.get()
            try:
                return function(worker, item)
            finally:
                self._idle.put(worker)

        threads, source = ThreadPoolExecutor(self._jobs), iter(items)
        running: set[Future[Answer]] = set()
        try:
            while True:
                for item in itertools.islice(source, self._jobs + 1 - len(running)):
                    running.add(threads.submit(work, item))
                if not running:
                    return
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def catalogue(self) -> tuple[list[LibraryKernel], list[LibraryKernel]]:
        """The faults and the alternatives."""
        return _ask(self._workers[0], ListKernels())

    def catches(
        self, entries: Sequence[LibraryKernel], cases: Iterable[Case]
    ) -> Iterator[tuple[LibraryKernel, Result | None]]:
        """For each fault, the first of the cases that catches it."""
        by_operator: dict[str, list[tuple[int, Task]]] = defaultdict(list)
        for place, case in enumerate(cases):
            task = Task.of(case)
            for op in {call.op for call in case.calls}:
                by_operator[op].append((place, task))

        def hunt(worker: SupervisedWorker, entry: LibraryKernel) -> tuple[LibraryKernel, Result | None]:
            tasks = (task for _, task in heapq.merge(*(by_operator.get(op, ()) for op in entry.ops)))
            found = (_ask(worker, CatchFault(entry.name, batch)) for batch in _batches(tasks))
            return entry, next(filter(None, found), None)

        return self._map(hunt, entries)

    def trials(self, entries: Sequence[LibraryKernel], cases: Iterable[Case]) -> Iterator[tuple[str, Result]]:
        """Each alternative's result on each case of its operators."""
        names = [entry.name for entry in entries]
        answers = self._map(
            lambda worker, batch: _ask(worker, TryAlternatives(names, batch)), _batches(map(Task.of, cases))
        )
        return itertools.chain.from_iterable(answers)
