"""What the workers that share one device have learnt of it, and how many of them it has room for. No torch."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from opconform.cases.model import Case
from opconform.engine.messages import Task
from opconform.errors import BackendUnavailable
from opconform.results.model import Result

#: A device's last worker gets so many attempts to start, this long apart: its predecessor may still hold the device.
START_ATTEMPTS, START_PAUSE = 3, 1.0


class DeviceUser(Protocol):
    tasks: deque[Task]

    def stop(self) -> bool: ...


class Device:
    def __init__(self, backend: str, backlog: deque[Task], warn: Callable[[str], None]) -> None:
        """The cases of a worker that has to leave go to `backlog`."""
        self.backend, self._backlog, self._warn = backend, backlog, warn
        #: The workers that may have a process at present.
        self.workers: list[DeviceUser] = []
        #: By operator: a plain call that passed in a new worker, or None where it did not.
        self.plain_calls: dict[str, Case | None] = {}
        #: By operator: the fewest bytes of tensors with which a case ran out of memory in a new worker, alone.
        self.too_large: dict[str, int] = {}
        #: By a task's payload: what to report if it passes in a new worker.
        self.suspicions: dict[bytes, Result | None] = {}
        self._waiting: list[DeviceUser] = []
        self._failed_starts = 0
        self._has_refused = False
        self._lock = threading.Lock()

    def started(self) -> None:
        self._failed_starts = 0

    def failed_to_start(self, worker: DeviceUser, error: BackendUnavailable) -> None:
        """Goes on without the worker. For the last one it raises `error`, after a few attempts."""
        with self._lock:
            if len(self.workers) > 1:
                self._dismiss(worker)
                if not self._has_refused:
                    self._warn(f"going on with fewer workers, since one more could not start ({error})")
                self._has_refused = True
                return
            self._failed_starts += 1
        if self._failed_starts >= START_ATTEMPTS:
            raise error
        time.sleep(START_PAUSE)

    def clear_for(self, worker: DeviceUser) -> bool:
        """Stops the other workers, until `reopen`. Returns whether there were any."""
        others = [each for each in self.workers if each is not worker]
        self._waiting += others
        had_a_process = [self._dismiss(each) for each in others]
        return any(had_a_process)

    def reopen(self, *, crowded: bool) -> None:
        """`crowded` says that a case had room only once the others were stopped."""
        before = len(self.workers) + len(self._waiting)
        self.workers += self._waiting[: before // 2 - 1] if crowded else self._waiting
        self._waiting = []
        if crowded:
            self._warn(f"{self.backend} ran out of memory with {before} workers; going on with {len(self.workers)}")

    def _dismiss(self, worker: DeviceUser) -> bool:
        self.workers.remove(worker)
        self._backlog.extend(worker.tasks)
        worker.tasks.clear()
        return worker.stop()
