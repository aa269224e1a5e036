"""What a run asks of the place where its cases run: local workers, or a cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from opconform.cases.model import Case
from opconform.engine.cutoff import Cutoff
from opconform.engine.messages import Answer, Ready, Task, WorkerRequest
from opconform.results.model import Result


class ExperimentWorker(Protocol):
    """Runs experiments in one isolated process at a time. `fresh` asks for a process that has run nothing yet.

    Each method raises `NoRoomForWorker` if the device has no room for the process.
    """

    #: All the time that went into starting its processes.
    start_seconds: float

    def check(self, task: Task, timeout: float, fresh: bool) -> Result: ...

    def investigate(self, request: WorkerRequest[Answer], failure: tuple[Case, Result], fresh: bool) -> Answer:
        """Answers a request that may run the failing case. Raises `ProcessLost` or `RequestFailed`."""

    def ask_without_backend(self, request: WorkerRequest[Answer]) -> Answer:
        """Answers it in a new process that has only imported torch. Raises `ProcessLost` or `RequestFailed`."""

    def stop(self) -> bool:
        """Ends the process, so that the next request gets a new one."""


class Runner(Protocol):
    #: The devices, by their backends' names.
    backends: list[str]

    def start(self) -> list[Ready]: ...
    def run(self, tasks: Iterable[Task], cutoff: Cutoff | None = None) -> Iterator[Result]: ...
    def close(self) -> None: ...

    def release(self) -> None:
        """Stop the workers."""

    def workers(self) -> Sequence[ExperimentWorker]:
        """Those that `run` used, the live ones first."""

    def localise(self, text: str) -> str:
        """`text` with this machine's paths for those of any files that travelled."""
