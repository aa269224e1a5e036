"""Judges a watched program's calls in workers while it runs on, and gives the results in the program's order."""

from __future__ import annotations

import queue
import threading
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from opconform.engine.case_worker import TIMEOUT_WORK, CaseWorker, NoRoomForWorker
from opconform.engine.messages import RequestFailed, Task
from opconform.engine.pool import WorkerPool
from opconform.engine.process import ProcessLost
from opconform.results.model import Result, Status
from opconform.watching.calls import RealCall
from opconform.watching.requests import JudgeResults

#: The program waits while more than so many bytes, or so many calls, are waiting to be judged.
BACKLOG_BYTES, BACKLOG_CALLS = 2**30, 2000
#: An operator that has ended so many workers in this way gets no more calls.
GIVE_UP_AFTER = {Status.TIMEOUT: 2, Status.CRASH: 10}


class Judged(NamedTuple):
    call: RealCall
    result: Result
    #: The baseline's result on the same values, where it was needed.
    baseline: Result | None


class _Backend:
    """A pool's workers, for one thread at a time each."""

    def __init__(self, pool: WorkerPool) -> None:
        self._timeout = pool.settings.timeout
        self._idle: queue.LifoQueue[CaseWorker] = queue.LifoQueue()  # so that one starts only if the others are busy
        self._losses: Counter[tuple[str, Status]] = Counter()
        for worker in reversed(pool.workers()):
            self._idle.put(worker)

    def check(self, task: Task) -> Result:
        for status, limit in GIVE_UP_AFTER.items():
            if self._losses[task.op, status] >= limit:
                return Result.of(task.case(), Status.SKIPPED, f"given up after {limit} calls with the status {status}")
        while True:
            worker = self._idle.get()
            try:
                result = worker.check(task, self._timeout, fresh=False)
            except NoRoomForWorker:  # the others go on
                continue
            except BaseException:
                self._idle.put(worker)
                raise
            self._idle.put(worker)
            self._losses[task.op, result.status] += 1
            return result

    def judge(self, task: Task, request: JudgeResults) -> Result:
        worker = self._idle.get()
        try:
            return worker.ask(request, scale=max(task.work / TIMEOUT_WORK, 1))
        except (ProcessLost, RequestFailed) as error:
            return Result.of(task.case(), Status.INVALID, str(error))
        finally:
            self._idle.put(worker)


class Judges:
    """With `replays`, the pool's backend makes each call again. Otherwise the program's results are judged."""

    def __init__(self, pool: WorkerPool, baseline: WorkerPool | None, *, replays: bool) -> None:
        self._ours, self._baseline, self._replays = _Backend(pool), baseline and _Backend(baseline), replays
        self._threads = ThreadPoolExecutor(len(pool.workers()))
        self._waiting: deque[tuple[Future[Judged], int]] = deque()
        self._bytes = 0
        #: Large calls take turns, so that memory holds one of them at most.
        self._large = threading.Lock()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def is_behind(self) -> bool:
        return self._bytes > BACKLOG_BYTES or len(self._waiting) > BACKLOG_CALLS

    def submit(self, call: RealCall) -> None:
        task = Task.of(call.case)
        self._waiting.append((self._threads.submit(self._judge, call, task), task.tensor_bytes))
        self._bytes += task.tensor_bytes

    def finished(self, seconds: float = 0) -> Iterator[Judged]:
        """Waits that long for the next one."""
        if self._waiting and seconds:
            wait([self._waiting[0][0]], seconds)
        while self._waiting and self._waiting[0][0].done():
            future, size = self._waiting.popleft()
            self._bytes -= size
            yield future.result()

    def close(self) -> None:
        """Drops the calls that have not been judged."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _judge(self, call: RealCall, task: Task) -> Judged:
        with self._large if task.large else nullcontext():
            if self._replays:
                result = self._ours.check(task)
            else:
                result = self._ours.judge(task, JudgeResults(call.began.call, call.results or {}))
            is_compared = result.status.fails or result.metrics
            theirs = self._baseline.check(task) if self._baseline and is_compared else None
        if result.status is Status.INVALID:  # the program's call is no bad input of the user's
            reason = f"it has no reference: {result.message.partition('; correct the case')[0]}"
            result = replace(result, status=Status.SKIPPED, reason=reason, message=reason)
        return Judged(call, result, theirs)
