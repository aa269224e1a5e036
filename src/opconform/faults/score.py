"""The supervisor's side of the self-test: the faults that cases catch, and the correct kernels that they fail."""

from __future__ import annotations

import itertools
import queue
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

from opconform.cases.model import Case
from opconform.engine.child import Child, Lost
from opconform.engine.messages import Errand, Refusal, Task
from opconform.engine.settings import CheckSettings
from opconform.errors import UsageError
from opconform.results.model import Result

BATCH = 50
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Entry(NamedTuple):
    """A kernel of the library, by name."""

    name: str
    kind: str
    ops: tuple[str, ...]
    summary: str


def _batches(tasks: Iterable[Task]) -> Iterator[list[bytes]]:
    payloads = (task.payload for task in tasks)
    while batch := list(itertools.islice(payloads, BATCH)):
        yield batch


class Scorer:
    def __init__(self, settings: CheckSettings, jobs: int) -> None:
        self._jobs = jobs
        self._children = [Child(None, settings) for _ in range(jobs)]
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        for child in self._children:
            self._idle.put(child)

    def close(self) -> None:
        for child in self._children:
            child.close()

    @staticmethod
    def _ask(child: Child, function: str, *args: Any) -> Any:
        try:
            answer = child.ask(Errand(f"opconform.faults.trials:{function}", args), scale=10)
        except Lost as lost:
            raise UsageError(f"a case stopped the self-test ({lost}); `opconform run` can tell which") from None
        if isinstance(answer, Refusal):
            raise UsageError(f"the self-test failed: {answer.reason}")
        return answer

    def _map(self, function: Callable[[Child, Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
        """In order of completion. `items` may be endless."""

        def work(item: Item) -> Outcome:
            child = self._idle.get()
            try:
                return function(child, item)
            finally:
                self._idle.put(child)

        threads, source = ThreadPoolExecutor(self._jobs), iter(items)
        running: set[Future[Outcome]] = set()
        try:
            while running := running | {
                threads.submit(work, item) for item in itertools.islice(source, self._jobs + 1 - len(running))
            }:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def catalogue(self) -> tuple[list[Entry], list[Entry]]:
        """The faults and the alternatives."""
        return self._ask(self._children[0], "catalogue")

    def catches(self, entries: Sequence[Entry], cases: Iterable[Case]) -> Iterator[tuple[Entry, Result | None]]:
        """For each fault, a case that catches it."""
        by_operator: dict[str, list[Task]] = defaultdict(list)
        for case in cases:
            task = Task.of(case)
            for op in {call.op for call in case.calls}:
                by_operator[op].append(task)

        def hunt(child: Child, entry: Entry) -> tuple[Entry, Result | None]:
            tasks = [task for op in entry.ops for task in by_operator.get(op, ())]
            if entry.kind != "state":  # a mixed order finds the catch sooner; a stale cache depends on the given one
                random.Random(0).shuffle(tasks)
                tasks.sort(key=lambda task: task.large)
            found = (self._ask(child, "first_catch", entry.name, batch) for batch in _batches(tasks))
            return entry, next(filter(None, found), None)

        return self._map(hunt, entries)

    def trials(self, entries: Sequence[Entry], cases: Iterable[Case]) -> Iterator[tuple[str, Result]]:
        """Each alternative's result on each case of its operators."""
        names = [entry.name for entry in entries]
        answers = self._map(
            lambda child, batch: self._ask(child, "try_alternatives", names, batch), _batches(map(Task.of, cases))
        )
        return itertools.chain.from_iterable(answers)
