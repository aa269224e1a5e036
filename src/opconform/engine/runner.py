"""What a run asks of the place where its cases run: local workers, or a cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from opconform.engine.messages import Errand, Ready, Task
from opconform.engine.settings import Settings
from opconform.results.model import Result


class Worker(Protocol):
    """One isolated process. `ask` raises `Lost` if it dies or hangs."""

    def ask(self, message: Errand | list[tuple[bytes, bool]], scale: float = 1.0) -> Any: ...
    def close(self) -> None: ...


class Runner(Protocol):
    #: The devices, by their backends' names.
    backends: list[str]
    #: How many cases run at once.
    jobs: int

    def start(self) -> list[Ready]: ...
    def run(self, tasks: Iterable[Task]) -> Iterator[Result]: ...
    def close(self) -> None: ...

    def release(self) -> None:
        """Stop the workers that `run` used."""

    def open_worker(self, job: int, settings: Settings, *, bare: bool = False) -> Worker:
        """A new process on that job's device; or, if `bare`, one beside it with no backend."""

    def localise(self, text: str) -> str:
        """`text` with this machine's paths for those of any files that travelled."""
