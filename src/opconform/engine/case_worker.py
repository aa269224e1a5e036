"""A supervised worker that checks cases. When its process is lost, it decides which case is to blame. No torch."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace

from opconform.cases.model import Case
from opconform.declaration.features import plain_call
from opconform.engine.device import Device
from opconform.engine.messages import Answer, Batch, CaseReply, Task, WorkerRequest
from opconform.engine.process import ProcessLost
from opconform.engine.settings import CheckSettings
from opconform.engine.supervision import SupervisedWorker
from opconform.engine.worker_process import TICK, WorkerProcess
from opconform.errors import BackendUnavailable
from opconform.results.model import LEAK, STRAY_CRASH, Result, Status, too_large_for_the_device

#: The timeout is for this much work. It stretches for a case with more.
TIMEOUT_WORK = 2**29


class NoRoomForWorker(BackendUnavailable):
    """The device has no room for this worker. The others go on."""


class CaseWorker(SupervisedWorker):
    def __init__(self, device: Device, settings: CheckSettings) -> None:
        super().__init__(device.backend, settings)
        self.device = device
        #: The cases that it has to run. The first of them is the one running.
        self.tasks: deque[Task] = deque()
        #: Whether the process has been sent them.
        self.sent = False
        #: Whether the process has paused, to give some of the cases away.
        self.is_slow = False
        #: All the time that it has waited for processes to start.
        self.start_seconds = 0.0
        self._opened = 0.0
        #: The last case that this process finished, and whether it has run anything at all.
        self._previous: Task | None = None
        self._is_used = False
        #: A plain call that the next process runs first, to learn whether it can serve as a canary.
        self._trial: Task | None = None
        #: Whether the first case ran out of memory, and now runs again with the device to itself.
        self._was_crowded = False
        #: Set for an experiment. A crash or a lack of memory is then taken at face value.
        self._experiment_timeout: float | None = None

    def start(self) -> WorkerProcess:
        if self.process is None:
            self._opened = time.monotonic()
        return super().start()

    def stop(self) -> bool:
        self.sent, self._previous, self._is_used = False, None, False
        return super().stop()

    def abandon(self) -> None:
        """Drops its cases. A worker that is busy with them is stopped."""
        if self.sent:
            self.stop()
        self.tasks.clear()
        self._trial, self._was_crowded = None, False
        self.device.reopen(crowded=False)

    def keep_only(self, admits: Callable[[Task], bool]) -> None:
        """Call it while the worker has none of the cases. One that is being run again stays."""
        again = self.device.suspicions
        self.tasks = deque(task for task in self.tasks if self._was_crowded or task.payload in again or admits(task))

    def feed(self) -> None:
        if not self.tasks or self.sent:
            return
        try:
            process = self.start()
        except BackendUnavailable as error:
            self.device.failed_to_start(self, error)
            return
        if process.ready:
            tasks = [self._trial] if self._trial else self.tasks
            cases = [(task.payload, task.large) for task in tasks]
            process.send(Batch(cases, self.device.plain_calls, is_retry=self._was_crowded))
            self.sent, self._is_used, self.is_slow = True, True, False

    def collect(self, *, watch: bool = False) -> Iterator[Result]:
        """The results that have come. With `watch`, it also looks whether the worker has died or hangs."""
        try:
            while self.process is not None and self.tasks and self.process.has_message():
                if reply := self.process.receive():
                    yield from self._take(reply)
                else:
                    self.start_seconds += time.monotonic() - self._opened
                    self.device.started()
            if watch and self.process is not None and self.tasks:
                task = self.tasks[0]
                self.process.watch(max(task.work / TIMEOUT_WORK, 1), self._experiment_timeout, large=task.large)
        except ProcessLost as lost:
            yield from self._recover(lost)
        except BackendUnavailable as error:
            self.stop()
            self.device.failed_to_start(self, error)

    def _take(self, reply: CaseReply) -> Iterator[Result]:
        result = reply.result
        if self._trial is not None:
            self._end_trial(passed=result.status is Status.PASS, spent=reply.spent)
        elif reply.out_of_memory and self._experiment_timeout is None:
            yield from self._find_room(result)
        elif self._was_crowded:
            self._was_crowded = False
            self.device.reopen(crowded=True)
            if result.status is Status.PASS:
                yield from self._finish(result, spent=reply.spent)
            else:  # the shortage may have spoilt the worker
                self.stop()
        elif reply.spent and result.status in (Status.SKIPPED, Status.INVALID) and self._gets_another_chance():
            # The reference ran out of memory, or died. A kernel that leaks can cause that, and so can a kill.
            self.stop()
        else:
            yield from self._finish(result, spent=reply.spent)
            self.sent = self.sent and not reply.out_of_memory
        if reply.is_slow:
            self.sent, self.is_slow = False, True

    def _gets_another_chance(self, suspicion: Result | None = None) -> bool:
        payload = self.tasks[0].payload
        if payload in self.device.suspicions and self._previous is None:
            return False
        self.device.suspicions[payload] = suspicion or self.device.suspicions.get(payload)
        return True

    def _find_room(self, result: Result) -> Iterator[Result]:
        """Other workers may have filled the device, this one may leak, or the case may be too large."""
        task, self.sent, self._was_crowded = self.tasks[0], False, False
        if task.tensor_bytes < self.device.too_large.get(task.op, task.tensor_bytes + 1):
            if self.device.clear_for(self):
                self._was_crowded = True
                return
            if self._previous is not None:
                self._gets_another_chance(replace(result, reason=f"{result.reason}\n{LEAK}"))
                self.stop()
                return
            self.device.too_large[task.op] = task.tensor_bytes
        previous = self._previous
        yield from self._finish(too_large_for_the_device(result), spent=False)
        self._previous, self.sent = previous, False

    def _finish(self, result: Result, *, spent: bool) -> Iterator[Result]:
        assert self.process is not None
        task = self._previous = self.tasks.popleft()
        self.sent = bool(self.tasks)
        result.origin, result.worker = task.origin, self.process.name
        suspicion = self.device.suspicions.pop(task.payload, None) if self.device.suspicions else None
        self.device.reopen(crowded=False)
        if spent:
            self.stop()
        if suspicion is not None and not result.status.fails and result.status is not Status.INVALID:
            suspicion.origin = task.origin
            if suspicion.case != result.case:
                yield suspicion
            elif result.status is not Status.SKIPPED:
                result = suspicion
        yield result

    def _end_trial(self, *, passed: bool, spent: bool) -> None:
        assert self._trial is not None
        self.device.plain_calls[self._trial.op] = self._trial.case() if passed else None
        self._trial, self.sent = None, False
        if spent:
            self.stop()

    def _recover(self, lost: ProcessLost) -> Iterator[Result]:
        assert self.process is not None
        case, previous, self._was_crowded = self.tasks[0].case(), self._previous, False
        if self._trial is not None:
            self._end_trial(passed=False, spent=True)
        elif lost.spoilt:
            calls = [*([previous.case().last] if previous else []), case.last]
            model = next((call for call in calls if not call.rejects), None)
            if model is not None and model.op not in self.device.plain_calls:
                self._trial = Task.of(Case((plain_call(model),)))
            self.stop()
        elif lost.from_outside and self._gets_another_chance():
            self.stop()
        elif previous is None or self._experiment_timeout is not None or (lost.hung and not lost.in_reference):
            yield from self._finish(_result_of_loss(case, lost), spent=True)
        else:
            # An earlier case may have spoilt the process. If this one passes alone, the crash is put down to the pair.
            pair = Case((*previous.case().calls, *case.calls))
            crash = Result.of(pair, Status.CRASH, f"{lost}\n{STRAY_CRASH}", message=lost.how, is_stray_crash=True)
            self._gets_another_chance(replace(crash, worker=self.process.name))
            self.stop()

    def check(self, task: Task, timeout: float, fresh: bool) -> Result:
        self._make_ready(fresh=fresh)
        self._experiment_timeout = timeout
        self.tasks.append(task)
        try:
            while self.tasks:
                self._make_ready(fresh=False)
                self.feed()
                assert self.process is not None
                self.process.connection.poll(TICK)
                results = list(self.collect(watch=True))
            return results[-1]
        finally:
            self._experiment_timeout = None
            self.tasks.clear()

    def investigate(self, request: WorkerRequest[Answer], failure: tuple[Case, Result], fresh: bool) -> Answer:
        self._make_ready(fresh=fresh)
        self._is_used = True
        try:
            return self.ask(request, plain_calls=self.device.plain_calls, failure=failure)
        except ProcessLost as lost:
            if fresh or not (lost.spoilt or lost.from_outside):
                raise
        return self.investigate(request, failure, fresh=True)

    def ask_without_backend(self, request: WorkerRequest[Answer]) -> Answer:
        self.stop()  # the request may open the device itself, which may take one process only
        began = time.monotonic()
        with closing(SupervisedWorker(None, self.settings)) as worker:
            try:
                return worker.ask(request)
            finally:
                self.start_seconds += time.monotonic() - began

    def _make_ready(self, *, fresh: bool) -> None:
        if fresh and self._is_used:
            self.stop()
        while self.process is None or not self.process.ready:
            if self not in self.device.workers:
                raise NoRoomForWorker(f"{self.device.backend} has no room for another worker")
            began = time.monotonic()
            try:
                self.wait_until_ready()
                self.device.started()
            except BackendUnavailable as error:
                self.device.failed_to_start(self, error)
            self.start_seconds += time.monotonic() - began


def _result_of_loss(case: Case, lost: ProcessLost) -> Result:
    if lost.in_reference:
        return Result.of(case, Status.INVALID, f"the CPU reference cannot run this case: {lost}")
    return Result.of(case, Status.TIMEOUT if lost.hung else Status.CRASH, str(lost), message=lost.how)
