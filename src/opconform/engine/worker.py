"""The main function of a worker process. It imports torch only once it runs there."""

from __future__ import annotations

import faulthandler
import multiprocessing
import os
import pickle
import platform
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Mapping, MutableSequence
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from opconform.backends import clock
from opconform.cases.model import Case
from opconform.engine.messages import Batch, CaseReply, Envelope, Ready, RequestFailed
from opconform.engine.settings import CheckSettings
from opconform.errors import UsageError, describe_error
from opconform.results.model import Result, Status

if TYPE_CHECKING:
    from opconform.backends.base import Backend
    from opconform.engine.soundness import Soundness

#: A batch that has taken this long, beyond what a start takes, is worth sharing with a worker that has none.
SLOW_BATCH_SECONDS = 2.0


def main(
    connection: Connection, cells: MutableSequence[float], log: str, backend: str | None, settings: CheckSettings
) -> None:
    """With no `backend`, it can answer requests but cannot check cases."""
    code = 1
    try:
        _isolate(log)
        clock.cells = cells
        _Server(connection, settings).serve(backend)
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)  # a kernel's threads and exit handlers could keep the process alive


def _isolate(log: str) -> None:
    """Gives the process its own output and process group, and makes it end when the supervisor does."""
    output = os.open(log, os.O_RDWR | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.setsid()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    faulthandler.enable(2, all_threads=False)
    warnings.simplefilter("ignore")
    os.environ.pop("PYTHONSAFEPATH", None)

    def follow_supervisor() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            with suppress(OSError):
                os.unlink(log)
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=follow_supervisor, daemon=True).start()


def _failure(error: Exception) -> RequestFailed:
    return RequestFailed(str(error) if isinstance(error, UsageError) else describe_error(error))


class _Server:
    def __init__(self, connection: Connection, settings: CheckSettings) -> None:
        self.connection, self.settings = connection, settings
        self.backend: Backend
        self.soundness: Soundness
        self._patience = SLOW_BATCH_SECONDS

    def serve(self, name: str | None) -> None:
        began = time.monotonic()
        try:
            self.connection.send(self._start(name))
            self._patience += time.monotonic() - began
        except Exception as error:
            self.connection.send(_failure(error))
            return
        while True:
            message = self.connection.recv()
            if isinstance(message, Batch):
                self._batch(message)
            else:
                self._answer(message)

    def _answer(self, envelope: Envelope) -> None:
        if envelope.plain_calls is not None:
            self._leave_unless_sound(envelope.plain_calls)
        try:
            answer = envelope.request.run(getattr(self, "backend", None), self.settings)
        except Exception as error:
            answer = _failure(error)
        self.connection.send(answer)
        if envelope.failure is not None:
            self.soundness.note(*envelope.failure, troubled=True)

    def _batch(self, batch: Batch) -> None:
        began = time.monotonic()
        for position, (payload, large) in enumerate(batch.cases):
            case = pickle.loads(payload)
            if position or not batch.is_retry:
                self._leave_unless_sound(batch.plain_calls, case)
            clock.cells[clock.TOUCHED] = 0
            reply = self._check(case, large, batch.plain_calls)
            if time.monotonic() - began > self._patience:
                reply = reply._replace(is_slow=True)
            self.connection.send_bytes(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
            if reply.spent or reply.out_of_memory or reply.is_slow:
                return

    def _leave_unless_sound(self, plain_calls: Mapping[str, Case | None], upcoming: Case | None = None) -> None:
        """However the process ends during the test, the supervisor sees that no case is to blame."""
        clock.cells[clock.TESTING] = 1
        if not self.soundness.holds(plain_calls, upcoming):
            sys.exit(0)
        clock.cells[clock.TESTING] = 0

    def _start(self, name: str | None) -> Ready:
        import_module("opconform.engine.preload")
        import numpy
        import torch

        from opconform.backends.functions import import_file
        from opconform.backends.registry import open_backend
        from opconform.engine.dirt import keep_freed_memory, uses_host_memory
        from opconform.engine.referees import start_referees
        from opconform.engine.soundness import Soundness

        torch.set_num_threads(1)
        if name is None:
            return Ready()
        start_referees(self.settings, name)
        for path in self.settings.operator_paths():
            import_file(path)
        self.backend = backend = open_backend(name, self.settings.allow)
        self.soundness = Soundness(backend, self.settings)
        if uses_host_memory(backend):
            keep_freed_memory()
        about = backend.describe()
        versions = {"python": platform.python_version(), "torch": torch.__version__, "numpy": numpy.__version__}
        # As plain text: the supervisor must not import torch to read them.
        versions = {key: "".join(str(value)) for key, value in {**versions, **about.versions}.items()}
        return Ready(
            about.device, about.simulated, versions, about.switches, backend.declared.texts(), backend.host_copies
        )

    def _check(self, case: Case, large: bool, plain_calls: Mapping[str, Case | None]) -> CaseReply:
        from opconform.engine.check import CaseCheck
        from opconform.engine.referees import referee_for
        from opconform.engine.threads import use_threads

        use_threads(large)
        check = CaseCheck(case, self.backend, self.settings, referee_for)
        try:
            result = check.run()
            if large:
                for call in case.calls:
                    referee_for(call.op).release()
        except Exception as error:
            traceback.print_exc()
            reason = f"the result could not be judged: {describe_error(error)}"
            return CaseReply(Result.of(case, Status.ERROR, reason, exception=type(error).__name__), spent=True)
        self.soundness.note(case, result, troubled=check.troubled)
        if check.if_spoilt is not None and not self.soundness.holds(plain_calls):
            return CaseReply(check.if_spoilt, spent=True)
        # A case is skipped for lack of the host's memory, which this process may be holding.
        return CaseReply(result, check.spent or result.status is Status.SKIPPED, check.out_of_memory)
