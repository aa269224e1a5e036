"""A supervisor's handle on one worker process. It tells when the process has died or hangs, and why. No torch."""

from __future__ import annotations

import os
import secrets
import signal
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Any

from opconform.backends import clock
from opconform.engine import worker
from opconform.engine.fork_server import CONTEXT, warm_up
from opconform.engine.messages import Ready, RequestFailed
from opconform.engine.monitor import ProcessMonitor
from opconform.engine.process import ChildProcess, ProcessLost
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable

#: Importing torch and starting a device may take this long, on top of the kernel's timeout.
START_SECONDS = 60
#: Making the inputs and the reference of a case that is not large may take this long, on top of the kernel's timeout.
HARNESS_SECONDS = 300
LOG_LIMIT = 2**20
#: A busy worker is looked at this often, in seconds.
TICK = 0.05
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
#: The exit status that multiprocessing gives every worker once the fork server has died.
_NO_STATUS = 255
_SERVER_DIED = "the process that starts the workers was killed, perhaps for lack of memory"
#: multiprocessing's bookkeeping is not safe for threads: each start reads the exit status of every other process.
_PROCESSES = threading.RLock()


class WorkerProcess(ChildProcess):
    """Until it is ready, its loss raises `BackendUnavailable`. After that it raises `ProcessLost`."""

    def __init__(self, backend: str | None, settings: CheckSettings) -> None:
        self.backend, self.settings = backend, settings
        self.name = secrets.token_hex(3)
        self.ready: Ready | None = None
        self._cells = CONTEXT.RawArray("d", len(clock.cells))
        super().__init__()
        self._heard = time.monotonic()
        self._monitor = ProcessMonitor(self.pid)

    def _start(self, connection: Connection) -> int:
        arguments = (connection, self._cells, self._log_path, self.backend, self.settings)
        self._process = CONTEXT.Process(target=worker.main, args=arguments)
        try:
            with _PROCESSES:
                warm_up()
                self._process.start()
        except (EOFError, OSError) as error:
            cause = _SERVER_DIED if isinstance(error, (EOFError, ConnectionError)) else error
            raise BackendUnavailable(f"no worker could be started: {cause}") from None
        return self._process.pid

    def exit_code(self, wait_seconds: float = 0) -> int | None:
        wait([self._process.sentinel], wait_seconds)
        with _PROCESSES:
            return self._process.exitcode

    def _stop(self) -> None:
        self._process.kill()

    def send(self, message: Any) -> None:
        self._heard = time.monotonic()
        super().send(message)

    def receive(self) -> Any:
        """The next message. The first says whether the backend started; it is dealt with here, and gives None."""
        try:
            message = super().receive()
        except ProcessLost as lost:
            raise self._diagnosed(lost) from None
        self._heard = time.monotonic()
        if self.ready is not None:
            return message
        if isinstance(message, RequestFailed):
            raise BackendUnavailable(f"{self._label()} is unavailable: {message}")
        self.ready = message
        self._monitor.note_start()
        return None

    def kernel_seconds(self) -> float:
        started = self._cells[clock.STARTED]
        return time.monotonic() - started if started else 0.0

    def watch(self, scale: float = 1.0, timeout: float | None = None, *, large: bool = False) -> None:
        """Raises if the busy worker has died or hung. `scale` stretches the time limits, for a large case."""
        if os.fstat(self._log).st_size > LOG_LIMIT:
            os.ftruncate(self._log, 0)
        now, started, timeout = time.monotonic(), self._cells[clock.STARTED], (timeout or self.settings.timeout) * scale
        if self.ready and not large:
            self._monitor.note_memory()
        compiling = self._monitor.compile_seconds(started, timeout) if started and now - started > TICK else 0
        patience = timeout + (START_SECONDS if self.ready is None else HARNESS_SECONDS * scale)
        # A process that the kernel forked may keep the pipe open after the worker's death.
        dead = self.exit_code() is not None
        limit = timeout if started else patience
        late = now - (started or self._heard) > limit + min(compiling, HARNESS_SECONDS)
        if (dead or late) and not self.connection.poll():
            if dead:
                raise self._diagnosed(self._death())
            raise self._diagnosed(ProcessLost(f"no answer after {limit:g} s", self._last_output(), hung=True))

    def _label(self) -> str:
        return f"backend {self.backend}" if self.backend else "torch"

    def _diagnosed(self, lost: ProcessLost) -> Exception:
        """Adds what the worker was doing, and whether the cause seems to lie outside it."""
        is_orphan = lost.exit_code == _NO_STATUS and self._monitor.is_orphan()
        if is_orphan:
            lost.how = _SERVER_DIED
        if self.ready is None:
            return BackendUnavailable(f"{self._label()} failed to start: {lost}")
        lost.in_reference = not self._cells[clock.TOUCHED]
        lost.spoilt = bool(self._cells[clock.TESTING])
        was_killed = lost.exit_code is not None and -lost.exit_code in _SENT_BY_OTHERS
        # A worker that has grown is killed for the memory that its kernels leak.
        lost.from_outside = is_orphan or (was_killed and not self._monitor.has_grown)
        return lost
