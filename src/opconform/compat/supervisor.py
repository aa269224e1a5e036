"""Runs each file in a worker of its own, and passes its calls on to the backend's worker. No torch."""

from __future__ import annotations

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path
from tempfile import TemporaryDirectory

from opconform.backends.hardware import ascend_without_torch_npu, instead_of_simulating
from opconform.compat.model import Collected, RoutedCall, RoutedReply, Started, TestOptions, TestOutcome
from opconform.compat.requests import CheckStandIn, RunRoutedCall, RunTestFile
from opconform.engine.messages import Ready, RequestFailed
from opconform.engine.process import ProcessLost
from opconform.engine.settings import CheckSettings
from opconform.engine.supervision import SupervisedWorker, ask_once, try_backend
from opconform.errors import BackendUnavailable, UsageError
from opconform.numerics.allowances import Allowances


class Supervisor:
    """The backend has its own process, since the stand-in cannot share one with CUDA."""

    def __init__(self, backend: str, settings: CheckSettings, *, strict: bool = False, keyword: str = "") -> None:
        self.settings = settings
        #: Why real hardware was passed over.
        self.notes: list[str] = []
        self.backend: Ready | None = None
        kind, _, index = backend.partition(":")
        keeps_operators = backend == "auto" or (kind in ("sim", "npu") and (not index or index.isdecimal()))
        if keeps_operators and kind != "auto":
            try_backend(backend, settings)
            npu = int(index or 0) if kind == "npu" else None
        elif kind == "npu":
            raise UsageError(f"opconform test runs on one device; write npu or npu:0, not {backend}")
        else:
            npu = self._real_npu(required=keeps_operators)
        self.job = TestOptions(npu, None if keeps_operators else backend, strict, keyword)
        self._backend_worker = SupervisedWorker(self.job.routed_to, settings)

    def _real_npu(self, *, required: bool) -> int | None:
        """`required` says that the NPU is what is tested, so that the simulated one is no stand-in for a broken one."""
        if not find_spec("torch_npu"):
            if required and (obstacle := ascend_without_torch_npu()):
                raise instead_of_simulating([obstacle])
            return None
        try:
            try_backend("npu", self.settings)
        except BackendUnavailable as error:
            if required:
                raise instead_of_simulating([str(error)]) from None
            self.notes.append(f"npu was passed over: {error}")
            return None
        return 0

    def __enter__(self) -> Supervisor:
        try:
            if self.job.npu is None:
                # The user's timeout is for a test, and may be too short for installing the simulator.
                ask_once(CheckStandIn(), replace(self.settings, timeout=CheckSettings.timeout))
            if self.job.routed_to:
                self.backend = self._backend_worker.wait_until_ready()
                allow = self.settings.allow | Allowances.parse(self.backend.declared)
                self.settings = self._backend_worker.settings = replace(self.settings, allow=allow)
        except BaseException:
            self._backend_worker.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._backend_worker.close()

    def run_file(self, file: Path) -> Generator[TestOutcome, None, None]:
        """After a crash or a hang, a fresh process goes on with the next test."""
        done: set[str] = set()
        while (yield from self._attempt(file, done)):
            pass

    def _attempt(self, file: Path, done: set[str]) -> Generator[TestOutcome, None, bool]:
        """Returns whether tests remain."""
        remaining: set[str] = set()
        current, began = "", time.monotonic()
        ours, theirs = Pipe()
        worker, output = SupervisedWorker(None, self.settings), ""
        with TemporaryDirectory(prefix="opconform-") as scratch, ours, theirs, closing(worker):
            try:
                for message in worker.follow(RunTestFile(self.job, str(file), done, theirs, scratch), ours):
                    if isinstance(message, RoutedCall):
                        ours.send(self._relay(message))
                    elif isinstance(message, UsageError):
                        raise message
                    elif isinstance(message, Collected):
                        remaining = set(message.names)
                    elif isinstance(message, Started):
                        current, began = message.name, time.monotonic()
                    elif isinstance(message, TestOutcome):
                        done.add(message.name)
                        current = ""
                        yield message
                if remaining <= done:
                    return False
                reason = "the test stopped the whole run"
            except ProcessLost as lost:
                reason, output = f"{'timeout' if lost.hung else 'crash'}: {lost.how}", lost.output
            except RequestFailed as error:
                reason = f"crash: {error}"
            except BrokenPipeError:
                reason = "crash: the process died during a call of the backend"
        done.add(current)
        yield TestOutcome(str(file), current, "failed", reason, output, time.monotonic() - began)
        return bool(current and remaining - done)

    def _relay(self, routed: RoutedCall) -> RoutedReply:
        try:
            reply = self._backend_worker.ask(RunRoutedCall(routed))
        except ProcessLost as lost:
            lost.how = f"backend {self.job.routed_to}, in {routed.call}: {lost.how}"
            raise
        except RequestFailed as error:
            return RoutedReply("wrong", str(error))
        if reply.status == "raised":  # device errors are sticky
            self._backend_worker.stop()
        return reply
