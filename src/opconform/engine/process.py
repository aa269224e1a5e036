"""A child process with a pipe and a log, and the account of how it was lost. No torch."""

from __future__ import annotations

import os
import select
import signal
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any

from opconform.engine.machine import describe_exit

#: Of the bytes at the end of a lost process's log, so many characters are reported.
LOG_TAIL, LAST_WORDS = 2**15, 600


@dataclass(eq=False)
class ProcessLost(Exception):
    """A child process died or hung."""

    how: str
    #: What it printed last.
    output: str = ""
    exit_code: int | None = None
    hung: bool = False
    #: For a worker: no kernel had yet run in the case.
    in_reference: bool = False
    #: For a worker: it failed its own test between two cases.
    spoilt: bool = False
    #: For a worker: another program seems to have killed it, or the process that started it.
    from_outside: bool = False

    def __str__(self) -> str:
        return f"{self.how}; its last output:\n{self.output}" if self.output else self.how


class ChildProcess(ABC):
    """A subclass says how the process starts. It must lead a process group, and write its output to the log."""

    def __init__(self) -> None:
        self._log, self._log_path = tempfile.mkstemp(prefix="opconform-", suffix=".log")
        self.connection, theirs = Pipe()
        try:
            with theirs:
                self.pid = self._start(theirs)
        except BaseException:
            self._close_files()
            raise
        self._poll = select.poll()
        self._poll.register(self.connection, select.POLLIN)

    @abstractmethod
    def _start(self, connection: Connection) -> int:
        """Starts the process with its end of the pipe, and returns its id."""

    @abstractmethod
    def exit_code(self, wait_seconds: float = 0) -> int | None:
        """None if the process is still running after the wait."""

    @abstractmethod
    def _stop(self) -> None:
        """Ends the process itself. `close` then kills what is left of its group."""

    def send(self, message: Any) -> None:
        with suppress(OSError):  # its death shows on the next read
            self.connection.send(message)

    def has_message(self) -> bool:
        return bool(self._poll.poll(0))  # a tenth of the cost of Connection.poll

    def receive(self) -> Any:
        """Waits for the next message. Raises `ProcessLost`."""
        try:
            return self.connection.recv()
        except Exception:  # the end of the pipe, or a kernel wrote into it
            raise self._death() from None

    def _death(self) -> ProcessLost:
        code = self.exit_code(wait_seconds=2)
        return ProcessLost(describe_exit(code), self._last_output(), code)

    def _last_output(self) -> str:
        """What was printed last, and of a fatal error's stack only the innermost frame."""
        size = os.fstat(self._log).st_size
        output = os.pread(self._log, LOG_TAIL, max(size - LOG_TAIL, 0)).decode(errors="replace")
        printed, _, stack = output.partition("Fatal Python error")
        lines = [line for line in printed.splitlines() if not line.startswith("frame #")]  # torch's C++ stack
        frames = [line.strip() for line in stack.splitlines() if line.startswith("  File")]
        return "\n".join(filter(None, ["\n".join(lines).strip()[-LAST_WORDS:], *frames[:1]]))

    def close(self) -> None:
        """Ends the process and whatever it started."""
        if self.connection.closed:
            return
        self._stop()
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        self.exit_code(wait_seconds=5)
        self._close_files()

    def _close_files(self) -> None:
        self.connection.close()
        os.close(self._log)
        with suppress(OSError):
            os.unlink(self._log_path)
