"""A supervisor's handle on one worker process."""

from __future__ import annotations

import multiprocessing
import os
import secrets
import select
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import wait
from typing import Any

import psutil

from opconform.backends import clock
from opconform.backends.names import split_backends
from opconform.engine import worker
from opconform.engine.machine import describe_exit
from opconform.engine.messages import Errand, Ready, Refusal
from opconform.engine.settings import CheckSettings
from opconform.engine.vitals import Vitals
from opconform.errors import BackendUnavailable

#: Beyond the kernel's timeout: for importing torch and starting a device.
START_SECONDS = 60
#: Beyond the kernel's timeout: for making inputs and the reference, for a case that is not large.
HARNESS_SECONDS = 300
LOG_LIMIT = 2**20
LAST_WORDS, LOG_TAIL = 600, 2**15
TICK = 0.05
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
#: The exit status that multiprocessing gives every worker once the fork server has died.
_NO_STATUS = 255
_SERVER_DIED = "the process that starts the workers was killed, perhaps for lack of memory"

# Apple's frameworks do not survive a fork.
_CONTEXT: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
#: multiprocessing's bookkeeping is not safe for threads: each start reads the exit status of every other process.
_PROCESSES = threading.RLock()


def warm_up(*modules: str, backward: bool = False) -> None:
    """Start importing torch and `modules` for the workers, in the background. `backward` adds autograd's needs."""
    if _CONTEXT.get_start_method() != "forkserver":
        return
    _CONTEXT.set_forkserver_preload(["opconform.engine.preload", "opconform.engine.worker", *modules])
    resource_tracker.ensure_running()
    # A safe path keeps a `torch` folder in the working directory from being taken for the package.
    wanted = {"PYTHONSAFEPATH": "1", "OPCONFORM_PRELOAD_BACKWARD": "1" * backward}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Ctrl-C is the supervisor's to handle
    os.environ.update(added)
    try:
        forkserver.ensure_running()
    finally:
        for name in added:
            del os.environ[name]
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Lost(Exception):
    """The worker died or hung. The message says how."""

    def __init__(self, message: str, hung: bool = False, in_reference: bool = False, last_output: str = "") -> None:
        super().__init__(_with_output(message, last_output))
        self.message, self.last_output = message, last_output
        self.hung = hung
        #: No kernel had yet run in the case.
        self.in_reference = in_reference
        #: It failed its own test between two cases.
        self.spoilt = False
        #: Another program seems to have killed it, or the process that started it.
        self.from_outside = False


class Child:
    def __init__(self, backend: str | None, settings: CheckSettings) -> None:
        self.backend, self.settings = backend, settings
        self.name = secrets.token_hex(3)
        self.ready: Ready | None = None
        self._log, self._log_path = tempfile.mkstemp(prefix="opconform-", suffix=".log")
        self._cells = _CONTEXT.RawArray("d", len(clock.cells))
        self.connection, theirs = _CONTEXT.Pipe()
        arguments = (theirs, self._cells, self._log_path, backend, settings)
        self._process = _CONTEXT.Process(target=worker.main, args=arguments)
        try:
            with _PROCESSES:
                warm_up()
                self._process.start()
        except BaseException as error:
            os.unlink(self._log_path)
            if isinstance(error, (EOFError, OSError)):
                cause = _SERVER_DIED if isinstance(error, (EOFError, ConnectionError)) else error
                raise BackendUnavailable(f"no worker could be started: {cause}") from None
            raise
        theirs.close()
        self._poll = select.poll()
        self._poll.register(self.connection, select.POLLIN)
        self._heard = time.monotonic()
        self._vitals = Vitals(self._process.pid)

    def send(self, message: Any) -> None:
        self._heard = time.monotonic()
        with suppress(OSError):  # its death shows on the next read
            self.connection.send(message)

    def has_message(self) -> bool:
        return bool(self._poll.poll(0))  # a tenth of the cost of Connection.poll

    def receive(self) -> Any:
        """The next message, of which `connection` must have one. The first is taken care of here, and gives None."""
        try:
            message = self.connection.recv()
        except Exception:  # the end of the pipe, or a kernel wrote into it
            raise self._lost(None) from None
        self._heard = time.monotonic()
        if self.ready is not None:
            return message
        if isinstance(message, Refusal):
            raise BackendUnavailable(f"{self._label()} is unavailable: {message.reason}")
        self.ready = message
        self._vitals.note_start()
        return None

    def kernel_seconds(self) -> float:
        started = self._cells[clock.STARTED]
        return time.monotonic() - started if started else 0.0

    def watch(self, scale: float = 1.0, timeout: float | None = None, *, large: bool = False) -> None:
        """Raise `Lost` if the busy worker has died or hung. `scale` stretches the time limits, for a large case."""
        if os.fstat(self._log).st_size > LOG_LIMIT:
            os.ftruncate(self._log, 0)
        now, started, timeout = time.monotonic(), self._cells[clock.STARTED], (timeout or self.settings.timeout) * scale
        if self.ready and not large:
            self._vitals.note_memory()
        compiling = self._vitals.compile_seconds(started) if started and now - started > TICK else 0
        patience = timeout + (START_SECONDS if self.ready is None else HARNESS_SECONDS * scale)
        # A process that the kernel forked may keep the pipe open after the worker's death.
        dead = self._exit_code(0) is not None
        limit = timeout if started else patience
        late = now - (started or self._heard) > limit + min(compiling, HARNESS_SECONDS)
        if (dead or late) and not self.connection.poll():
            raise self._lost(None if dead else limit)

    def wait_until_ready(self) -> Ready:
        while self.ready is None:
            self.receive() if self.connection.poll(TICK) else self.watch()
        return self.ready

    def ask(self, message: Errand, scale: float = 1.0) -> Any:
        """Send one request and wait for its answer."""
        self.wait_until_ready()
        self.send(message)
        while not self.connection.poll(TICK):
            self.watch(scale)
        return self.receive()

    def _exit_code(self, wait_seconds: float) -> int | None:
        wait([self._process.sentinel], wait_seconds)
        with _PROCESSES:
            return self._process.exitcode

    def _label(self) -> str:
        return f"backend {self.backend}" if self.backend else "torch"

    def _lost(self, hung_for: float | None) -> Exception:
        code = self._exit_code(2) if hung_for is None else None
        how = describe_exit(code) if hung_for is None else f"no answer after {hung_for:g} s"
        if is_orphan := code == _NO_STATUS and self._vitals.is_orphan():
            how = _SERVER_DIED
        size = os.fstat(self._log).st_size
        output = os.pread(self._log, LOG_TAIL, max(size - LOG_TAIL, 0)).decode(errors="replace")
        words = _last_words(output)
        if self.ready is None:
            return BackendUnavailable(f"{self._label()} failed to start: {_with_output(how, words)}")
        lost = Lost(how, hung=hung_for is not None, in_reference=not self._cells[clock.TOUCHED], last_output=words)
        lost.spoilt = bool(self._cells[clock.TESTING])
        # A worker that has grown is killed for the memory that its kernels leak.
        lost.from_outside = is_orphan or (code is not None and -code in _SENT_BY_OTHERS and not self._vitals.has_grown)
        return lost

    def close(self) -> None:
        """Kills the worker and whatever it started."""
        if self.connection.closed:
            return
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._exit_code(5)
        self.connection.close()
        os.close(self._log)
        with suppress(OSError):
            os.unlink(self._log_path)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _with_output(message: str, last_output: str) -> str:
    return f"{message}; its last output:\n{last_output}" if last_output else message


def _last_words(output: str) -> str:
    """What was printed last, and of a fatal error's stack only the innermost frame."""
    printed, fatal, stack = output.partition("Fatal Python error")
    printed = "\n".join(line for line in printed.splitlines() if not line.startswith("frame #"))  # torch's C++ stack
    frames = [line.strip() for line in stack.splitlines() if line.startswith("  File")]
    return "\n".join(filter(None, [printed.strip()[-LAST_WORDS:], *frames[: bool(fatal)]]))


def run_errand(backend: str | None, settings: CheckSettings, errand: Errand) -> Any:
    """In a process of its own. Raises `BackendUnavailable` if the errand fails."""
    with Child(backend, settings) as child:
        try:
            answer = child.ask(errand)
        except Lost as lost:
            raise BackendUnavailable(str(lost)) from None
    if isinstance(answer, Refusal):
        raise BackendUnavailable(answer.reason)
    return answer


def resolve_backends(text: str, settings: CheckSettings) -> tuple[list[str], list[str]]:
    """Each device that `--backend` means, and notes for the user."""
    names, notes = [], []
    for name in split_backends(text):
        if name == "auto" or name.endswith(":all"):
            found, notes = run_errand(None, settings, Errand("opconform.engine.errands:resolve_backend", (name,)))
            names += found
        else:
            names.append(name)
    return list(dict.fromkeys(names)), notes


def shut_down() -> None:
    """For the end of a program: stop the fork server, which would linger while it unloads torch."""
    for process in psutil.Process().children():
        with suppress(psutil.Error):
            if any("from multiprocessing." in word for word in process.cmdline()):
                for each in (*process.children(recursive=True), process):
                    each.kill()
