"""Runs cases for the Python API outside the caller's process. No torch.

A helper process holds the worker pools. Starting them from the caller would take over its `multiprocessing` fork
server, and would import its main script again in each worker.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from opconform.backends.names import kernels_path
from opconform.backends.sources import fingerprint
from opconform.engine.messages import Errand, Task
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable, UsageError
from opconform.results.model import Result

#: Backends that stay open. Each holds a process, and perhaps a device's memory.
OPEN_BACKENDS = 4
EXIT_SECONDS = 5
_START = "import sys; sys.path[:] = sys.argv[1:]; from opconform.api.isolated import serve; serve()"


class _Request(NamedTuple):
    backend: str
    settings: CheckSettings
    #: Of the user's files, so that an edit opens the backend again.
    fingerprints: tuple[str, ...]
    tasks: list[Task]
    folder: str
    path: list[str]


class Answer(NamedTuple):
    results: list[Result]
    simulated: bool


class _Helper:
    def __init__(self) -> None:
        self._lock, self._owner = threading.Lock(), os.getpid()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, request: _Request) -> Answer:
        if self._owner != os.getpid():  # a forked child must not share its parent's pipes
            self._lock, self._owner, self._process = threading.Lock(), os.getpid(), None
        with self._lock:
            process = self._process if self._process and self._process.poll() is None else self._start()
            assert process.stdin and process.stdout
            try:
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                answer = pickle.load(process.stdout)
            except BaseException as error:  # such as Ctrl-C, after which its answer would go to the next question
                self._errors.seek(0)
                words = self._errors.read()[-600:].decode(errors="replace")
                process.terminate()
                self.close()
                if isinstance(error, (EOFError, BrokenPipeError)):
                    raise BackendUnavailable(f"opconform's helper process ended: {words}") from None
                raise
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def _start(self) -> subprocess.Popen[bytes]:
        self.close()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        command, pipe = [sys.executable, "-c", _START, *_import_path()], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._errors, start_new_session=True)
        return self._process

    def close(self) -> None:
        process, self._process = self._process, None
        if process is None or self._owner != os.getpid():
            return
        with suppress(OSError, ValueError, subprocess.TimeoutExpired):
            process.communicate(pickle.dumps(None), timeout=EXIT_SECONDS)
        process.kill()
        process.wait()
        self._errors.close()


_helper = _Helper()
atexit.register(_helper.close)


def _import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]


def run_isolated(tasks: list[Task], backend: str, settings: CheckSettings) -> Answer:
    """A crash that takes two cases gives one more result than there are tasks. Raises `BackendUnavailable`."""
    files: list[Path] = settings.operator_paths()
    if path := kernels_path(backend):
        files.append(path)
        backend = str(path.resolve())
    fingerprints = tuple(map(fingerprint, files))
    return _helper.ask(_Request(backend, settings, fingerprints, tasks, os.getcwd(), _import_path()))


def serve() -> None:
    """The helper process."""
    import signal

    from opconform.engine.child import run_errand, shut_down
    from opconform.engine.pool import Pool

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    pools: dict[tuple[object, ...], tuple[Pool, bool]] = {}

    def open_pool(name: str, settings: CheckSettings) -> tuple[Pool, bool]:
        if name == "auto" or name.endswith(":all"):
            name = run_errand(None, settings, Errand("opconform.engine.errands:resolve_backend", (name,)))[0][0]
        pool = Pool([name], settings, jobs=1)
        try:
            return pool, pool.start()[0].simulated
        except BaseException:
            pool.close()
            raise

    def answer(request: _Request) -> Answer | UsageError:
        os.chdir(request.folder)
        sys.path[:] = request.path
        key = request[:3]
        try:
            pools[key] = pools.pop(key) if key in pools else open_pool(request.backend, request.settings)
            pool, simulated = pools[key]
            if len(pools) > OPEN_BACKENDS:
                pools.pop(next(iter(pools)))[0].close()
            return Answer(list(pool.run(request.tasks)), simulated)
        except UsageError as error:
            if key in pools:
                pools.pop(key)[0].close()
            return error

    try:
        with suppress(EOFError):
            while request := pickle.load(requests):
                pickle.dump(answer(request), answers)
                answers.flush()
    finally:
        for pool, _ in pools.values():
            pool.close()
        shut_down()
