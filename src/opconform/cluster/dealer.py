"""Cuts a run's cases into batches for a cluster's workers."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opconform.engine.cutoff import Cutoff
from opconform.engine.messages import Task
from opconform.engine.pool import BATCH_WORK
from opconform.results.model import Result, Status

#: A Dask task costs milliseconds, so its batches are larger than a local worker's.
CLUSTER_BATCH_WORK = 2 * BATCH_WORK
#: The first batches are small, so that results come soon. They grow by this factor with each round over the workers.
FIRST_BATCH_WORK, GROWTH = CLUSTER_BATCH_WORK / 64, 2
#: A batch is at most this part of one worker's share of the work that is left, so that all workers end together.
PART_OF_A_SHARE = 1 / 2
#: A single case that has been on this many lost workers is taken to bring its machine down.
LOSSES = 3


class DealtBatch(NamedTuple):
    tasks: list[Task]
    #: How many Dask workers were lost while they had it.
    losses: int = 0


class Dealer:
    def __init__(self, tasks: Iterable[Task], cutoff: Cutoff) -> None:
        self._source, self._cutoff = iter(tasks), cutoff
        #: Batches that came back go first.
        self._returned: deque[DealtBatch] = deque()
        self._ahead: deque[Task] = deque()
        self._work_ahead = 0
        self._limit = FIRST_BATCH_WORK

    def next_task(self) -> Task | None:
        """The first case of the next batch, if any case still gets its turn."""
        while not self._cutoff.is_over():
            if self._returned:
                batch = self._returned.popleft()
                if tasks := list(filter(self._cutoff.admits, batch.tasks)):
                    self._returned.appendleft(batch._replace(tasks=tasks))
                    return tasks[0]
            elif not self._look_ahead(1):
                break
            elif self._cutoff.admits(self._ahead[0]):
                return self._ahead[0]
            else:
                self._pop()
        return None

    def deal(self, workers: int) -> DealtBatch:
        """Call it once `next_task` has found a case. A large case goes alone."""
        if self._returned:
            return self._returned.popleft()
        self._look_ahead(self._limit * workers / PART_OF_A_SHARE)
        room = min(self._limit, PART_OF_A_SHARE * self._work_ahead / workers)
        self._limit = min(self._limit * GROWTH ** (1 / workers), CLUSTER_BATCH_WORK)
        tasks = [first := self._pop()]
        room -= first.work
        while not first.large and self._ahead and not self._ahead[0].large and self._ahead[0].work <= room:
            if self._cutoff.admits(task := self._pop()):
                tasks.append(task)
                room -= task.work
        return DealtBatch(tasks)

    def take_back(self, batch: DealtBatch) -> None:
        self._returned.appendleft(batch)

    def lost(self, batch: DealtBatch) -> Iterator[Result]:
        """A batch that is lost twice goes on case by case, so that one case cannot take the rest with it."""
        if len(batch.tasks) > 1 and batch.losses:
            self._returned.extend(DealtBatch([task], 1) for task in batch.tasks)
        elif batch.losses + 1 < LOSSES:
            self.take_back(DealtBatch(batch.tasks, batch.losses + 1))
        else:
            task, reason = batch.tasks[0], f"{LOSSES} Dask workers were lost while it ran"
            yield Result.of(task.case(), Status.CRASH, reason, origin=task.origin)

    def _look_ahead(self, work: float) -> bool:
        """Reads cases until so much work is in sight. Returns whether there is any."""
        while self._work_ahead < work and (task := next(self._source, None)):
            self._ahead.append(task)
            self._work_ahead += task.work
        return bool(self._ahead)

    def _pop(self) -> Task:
        task = self._ahead.popleft()
        self._work_ahead -= task.work
        return task
