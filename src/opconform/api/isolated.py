"""Runs cases for the Python API outside the caller's process, through the pool server. No torch."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from opconform.api.messages import CheckAnswer, CheckRequest
from opconform.backends.names import kernels_path
from opconform.backends.sources import fingerprint
from opconform.engine.messages import Task
from opconform.engine.process import ChildProcess, ProcessLost
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable, UsageError

#: The pool server gets this long to stop its workers.
EXIT_SECONDS = 5
_START = "import sys; sys.path[:] = sys.argv[2:]; from opconform.api.pool_server import serve; serve(int(sys.argv[1]))"


class _ServerProcess(ChildProcess):
    def _start(self, connection: Connection) -> int:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, str(connection.fileno()), *_import_path()],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[connection.fileno()],
            start_new_session=True,
        )
        os.unlink(self._log_path)  # so that a caller that is killed leaves no file behind
        return self._process.pid

    def exit_code(self, wait_seconds: float = 0) -> int | None:
        try:
            return self._process.wait(wait_seconds)
        except subprocess.TimeoutExpired:
            return None

    def _stop(self) -> None:
        self._process.terminate()
        self.exit_code(EXIT_SECONDS)


class _Client:
    """Starts the pool server when it is needed, and passes it one request at a time."""

    def __init__(self) -> None:
        self.forget_server()

    def forget_server(self) -> None:
        """A forked child must not share its parent's server."""
        self._lock = threading.Lock()
        self._server: _ServerProcess | None = None

    def ask(self, request: CheckRequest) -> CheckAnswer:
        with self._lock:
            if self._server is None or self._server.exit_code() is not None:
                self.close()
                self._server = _ServerProcess()
            try:
                self._server.send(request)
                answer = self._server.receive()
            except ProcessLost as lost:
                self.close()
                raise BackendUnavailable(f"opconform's helper process ended: {lost}") from None
            except BaseException:  # such as Ctrl-C, after which the answer would go to the next request
                self.close()
                raise
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.close()


_client = _Client()
atexit.register(_client.close)
os.register_at_fork(after_in_child=_client.forget_server)


def _import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]


def run_isolated(tasks: list[Task], backend: str, settings: CheckSettings) -> CheckAnswer:
    """A crash that takes two cases gives one more result than there are tasks. Raises `BackendUnavailable`."""
    files: list[Path] = settings.operator_paths()
    if path := kernels_path(backend):
        files.append(path)
        backend = str(path.resolve())
    fingerprints = tuple(map(fingerprint, files))
    return _client.ask(CheckRequest(backend, settings, fingerprints, tasks, os.getcwd(), _import_path()))
