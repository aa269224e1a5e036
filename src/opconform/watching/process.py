"""The supervisor's handle on the watched program, which keeps the terminal and its standard streams. No torch."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Pipe
from typing import Any

from opconform.program import Program

#: A signal that went to the whole process group has reached the program too. It gets so long to end by that.
GRACE_SECONDS = 1.0
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class ProgramProcess:
    def __init__(self, program: Program, options: dict[str, Any]) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = program.command("opconform.watching.host", {**options, "descriptor": theirs.fileno()})
            # Only descriptors that were inheritable already stay open, such as those of the shell's <(...).
            os.set_inheritable(theirs.fileno(), True)
            self._process = subprocess.Popen(command, close_fds=False)
        #: The signal that asked the run to stop, if any.
        self.stopped_by: int | None = None
        self._pass_on_at: float | None = None

    @property
    def status(self) -> int | None:
        """None while it runs, and negative if a signal killed it."""
        return self._process.poll()

    def receive(self, seconds: float) -> list[object] | None:
        """The messages that come within that time. None once the program has ended and all of them are read."""
        has_ended = self.status is not None  # a process that it forked may keep the pipe open
        if self._connection.closed:
            time.sleep(0 if has_ended else seconds)
        elif self._connection.poll(0 if has_ended else seconds):
            try:
                return self._connection.recv()
            except (EOFError, OSError):
                self._connection.close()
        return None if has_ended else []

    def let_go_on(self) -> None:
        with suppress(OSError):
            self._connection.send_bytes(b"")

    def stop_listening(self) -> None:
        """The program then runs on unwatched."""
        self._connection.close()

    def wait(self) -> None:
        while self.status is None:
            self.pass_on_signals()
            time.sleep(0.05)

    @contextmanager
    def taking_signals(self) -> Iterator[None]:
        """While the program runs, it decides what Ctrl-C means."""

        def note(number: int, _: object) -> None:
            self.stopped_by = number
            if not (number == signal.SIGINT and _is_in_the_foreground()):
                self._pass_on_at = time.monotonic() + GRACE_SECONDS

        heeded = [number for number in _STOPPING if signal.getsignal(number) is not signal.SIG_IGN]  # as under nohup
        earlier = {number: signal.signal(number, note) for number in heeded}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def pass_on_signals(self) -> None:
        if self.stopped_by and self._pass_on_at is not None and time.monotonic() > self._pass_on_at:
            self._pass_on_at = None
            self._process.send_signal(self.stopped_by)


def _is_in_the_foreground() -> bool:
    """Then Ctrl-C comes from the terminal, which sends it to the program too."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
