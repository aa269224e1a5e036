"""What a run asks of the place where its cases run: local workers, or a cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from opconform.engine.cutoff import Cutoff
from opconform.engine.messages import Errand, Ready, Task
from opconform.results.model import Result


class Worker(Protocol):
    """One isolated process at a time, for experiments. `fresh` asks for one that has run nothing yet.

    Each method raises `SeatLost` if the device has no room for it.
    """

    #: All the time that went into starting its processes.
    start_seconds: float

    def check(self, task: Task, timeout: float, fresh: bool) -> Result: ...

    def run_errand(self, errand: Errand, fresh: bool) -> Any:
        """Raises `Lost` if the process dies or hangs."""

    def run_without_backend(self, errand: Errand) -> Any:
        """In a new process that has only imported torch. Raises `Lost`."""

    def vacate(self) -> bool:
        """Stops its process, so that the next request gets a new one."""


class Runner(Protocol):
    #: The devices, by their backends' names.
    backends: list[str]

    def start(self) -> list[Ready]: ...
    def run(self, tasks: Iterable[Task], cutoff: Cutoff | None = None) -> Iterator[Result]: ...
    def close(self) -> None: ...

    def release(self) -> None:
        """Stop the workers."""

    def workers(self) -> Sequence[Worker]:
        """Those that `run` used, the live ones first."""

    def localise(self, text: str) -> str:
        """`text` with this machine's paths for those of any files that travelled."""
