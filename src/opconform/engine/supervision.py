"""The supervised worker, through which every part of opconform runs code that needs torch or a device. No torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any

from opconform.cases.model import Case
from opconform.engine.messages import Answer, Envelope, Ready, RequestFailed, WorkerRequest
from opconform.engine.process import ProcessLost
from opconform.engine.settings import CheckSettings
from opconform.engine.worker_process import TICK, WorkerProcess
from opconform.errors import BackendUnavailable
from opconform.results.model import Result


class SupervisedWorker:
    """Answers requests in a process of its own, which has opened `backend` unless that is None.

    The process starts when it is first needed. If it dies or hangs, the request raises `ProcessLost`, and the next
    request gets a new process. One that cannot start raises `BackendUnavailable`.
    """

    def __init__(self, backend: str | None, settings: CheckSettings) -> None:
        self.backend, self.settings = backend, settings
        self.process: WorkerProcess | None = None
        self._is_closed = False

    def start(self) -> WorkerProcess:
        """Starts a process if there is none, and does not wait for it."""
        if self._is_closed:
            raise BackendUnavailable("the worker was closed")
        if self.process is None:
            self.process = WorkerProcess(self.backend, self.settings)
        return self.process

    def stop(self) -> bool:
        """Ends the process, and returns whether there was one."""
        process, self.process = self.process, None
        if process is not None:
            process.close()
        return process is not None

    def close(self) -> None:
        """Stops for good, even if another thread has more requests."""
        self._is_closed = True
        self.stop()

    def wait_until_ready(self) -> Ready:
        with self._running() as process:
            while process.ready is None:
                if process.connection.poll(TICK):
                    process.receive()
                else:
                    process.watch()
            return process.ready

    def ask(
        self,
        request: WorkerRequest[Answer],
        *,
        scale: float = 1.0,
        plain_calls: Mapping[str, Case | None] | None = None,
        failure: tuple[Case, Result] | None = None,
    ) -> Answer:
        """Waits for the answer. Raises `RequestFailed` if the request raised, and the process then lives on.

        `scale` stretches the time limits. `Envelope` describes the other options.
        """
        self.wait_until_ready()
        with self._running() as process:
            process.send(Envelope(request, plain_calls, failure))
            while not process.connection.poll(TICK):
                process.watch(scale)
            return _answer_from(process)

    def follow(self, request: WorkerRequest[None], pipe: Connection) -> Iterator[Any]:
        """Yields what the request sends while it runs. It holds the other end of `pipe`. Raises as `ask` does."""
        self.wait_until_ready()
        with self._running() as process:
            process.send(Envelope(request))
            while True:
                has_ended = process.has_message()  # asked first, so that all it sent before its end is in the pipe
                if pipe.poll():
                    yield pipe.recv()
                elif has_ended:
                    _answer_from(process)
                    return
                else:
                    process.watch()
                    wait([pipe, process.connection], TICK)

    @contextmanager
    def _running(self) -> Iterator[WorkerProcess]:
        try:
            yield self.start()
        except (ProcessLost, BackendUnavailable):
            self.stop()
            raise


def _answer_from(process: WorkerProcess) -> Any:
    answer = process.receive()
    if isinstance(answer, RequestFailed):
        raise answer
    return answer


def try_backend(backend: str, settings: CheckSettings) -> Ready:
    """Starts the backend in a worker, and stops it again. Raises `BackendUnavailable`."""
    with closing(SupervisedWorker(backend, settings)) as worker:
        return worker.wait_until_ready()


def ask_once(request: WorkerRequest[Answer], settings: CheckSettings) -> Answer:
    """Asks a new worker that has no backend. Raises `BackendUnavailable` if there is no answer."""
    with closing(SupervisedWorker(None, settings)) as worker:
        try:
            return worker.ask(request)
        except (ProcessLost, RequestFailed) as error:
            raise BackendUnavailable(str(error)) from None
