"""What `opconform test` asks of its workers."""

from __future__ import annotations

from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from opconform.compat.model import RoutedCall, RoutedReply, TestOptions
from opconform.engine.messages import WorkerRequest
from opconform.engine.settings import CheckSettings

if TYPE_CHECKING:
    from opconform.backends.base import Backend


class CheckStandIn(WorkerRequest[None]):
    """Fails if this torch cannot host the simulated NPU."""

    def run(self, backend: Backend | None, settings: CheckSettings) -> None:
        from opconform.simulator import install

        install()


@dataclass(frozen=True)
class RunTestFile(WorkerRequest[None]):
    """Runs the file's tests that are not `done`. Their progress, and their calls of the backend, go through `pipe`."""

    options: TestOptions
    file: str
    done: set[str]
    pipe: Connection
    scratch: str

    def run(self, backend: Backend | None, settings: CheckSettings) -> None:
        from opconform.compat.host import run_file

        run_file(settings, self.options, self.file, self.done, self.pipe, self.scratch)


@dataclass(frozen=True)
class RunRoutedCall(WorkerRequest[RoutedReply]):
    """Runs one of a test's calls on the backend."""

    routed: RoutedCall

    def run(self, backend: Backend | None, settings: CheckSettings) -> RoutedReply:
        from opconform.compat.remote import serve

        assert backend is not None
        return serve(backend, settings, self.routed)
