"""Runs each file in a worker of its own, and passes its calls on to the backend's worker. No torch."""

from __future__ import annotations

import time
from collections.abc import Generator
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from opconform.backends.hardware import ascend_without_torch_npu, instead_of_simulating
from opconform.compat.model import Collected, RoutedCall, RoutedReply, Started, TestOptions, TestOutcome
from opconform.engine.child import TICK, Child, Lost, run_errand
from opconform.engine.messages import Errand, Ready, Refusal
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable, UsageError
from opconform.numerics.allowances import Allowances


class Supervisor:
    """The backend has its own process, since the stand-in cannot share one with CUDA."""

    def __init__(self, backend: str, settings: CheckSettings, *, strict: bool = False, keyword: str = "") -> None:
        self.settings = settings
        #: Why real hardware was passed over.
        self.notes: list[str] = []
        self.backend: Ready | None = None
        self._worker: Child | None = None
        kind, _, index = backend.partition(":")
        keeps_operators = backend == "auto" or (kind in ("sim", "npu") and (not index or index.isdecimal()))
        if keeps_operators and kind != "auto":
            with Child(backend, settings) as trial:
                trial.wait_until_ready()
            npu = int(index or 0) if kind == "npu" else None
        elif kind == "npu":
            raise UsageError(f"opconform test runs on one device; write npu or npu:0, not {backend}")
        else:
            npu = self._real_npu(required=keeps_operators)
        self.job = TestOptions(npu, None if keeps_operators else backend, strict, keyword)

    def _real_npu(self, *, required: bool) -> int | None:
        """`required` says that the NPU is what is tested, so that the simulated one is no stand-in for a broken one."""
        if not find_spec("torch_npu"):
            if required and (obstacle := ascend_without_torch_npu()):
                raise instead_of_simulating([obstacle])
            return None
        try:
            with Child("npu", self.settings) as trial:
                trial.wait_until_ready()
        except BackendUnavailable as error:
            if required:
                raise instead_of_simulating([str(error)]) from None
            self.notes.append(f"npu was passed over: {error}")
            return None
        return 0

    def __enter__(self) -> Supervisor:
        try:
            if self.job.npu is None:
                run_errand(None, self._patient(), Errand("opconform.compat.host:check_stand_in"))
            if self.job.routed_to:
                self.backend = self._backend_worker().wait_until_ready()
                self.settings = replace(
                    self.settings, allow=self.settings.allow | Allowances.parse(self.backend.declared)
                )
        except BaseException:
            self._close_backend()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._close_backend()

    def _patient(self) -> CheckSettings:
        return replace(self.settings, timeout=CheckSettings().timeout)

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
        with TemporaryDirectory(prefix="opconform-") as scratch, ours, theirs, Child(None, self.settings) as child:
            child.wait_until_ready()
            child.send(Errand("opconform.compat.host:run_file", (self.job, str(file), done, theirs, scratch)))
            try:
                while (message := _next_message(child, ours)) is not None:
                    if isinstance(message, RoutedCall):
                        ours.send(self._relay(message))
                    elif isinstance(message, Refusal):
                        raise UsageError(message.reason)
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
                how = "the test stopped the whole run"
            except Lost as lost:
                how = f"{'timeout' if lost.hung else 'crash'}: {lost}"
            except BrokenPipeError:
                how = "crash: the process died during a call of the backend"
        reason, _, details = how.partition("; its last output:\n")
        done.add(current)
        yield TestOutcome(str(file), current, "failed", reason, details, time.monotonic() - began)
        return bool(current and remaining - done)

    def _backend_worker(self) -> Child:
        if self._worker is None:
            self._worker = Child(self.job.routed_to, self.settings)
        return self._worker

    def _close_backend(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _relay(self, request: RoutedCall) -> RoutedReply:
        try:
            reply = self._backend_worker().ask(Errand("opconform.compat.remote:serve", (request,)))
        except Lost as lost:
            self._close_backend()
            message = f"backend {self.job.routed_to}, in {request.call}: {lost}"
            raise Lost(message, hung=lost.hung, in_reference=False) from None
        if isinstance(reply, Refusal):
            reply = RoutedReply("wrong", reply.reason)
        if reply.status == "raised":  # device errors are sticky
            self._close_backend()
        return reply


def _next_message(child: Child, pipe: Connection) -> Any:
    """None once the file is finished. Raises `Lost`."""
    while not pipe.poll():
        if child.has_message():
            if pipe.poll():
                break
            if isinstance(answer := child.receive(), Refusal):
                raise Lost(answer.reason, hung=False, in_reference=False)
            return None
        child.watch()
        wait([pipe, child.connection], TICK)
    return pipe.recv()
