"""What triage asks of a worker, apart from checking cases."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opconform.cases.model import Case
from opconform.engine.messages import WorkerRequest
from opconform.engine.settings import CheckSettings
from opconform.results.model import Result

if TYPE_CHECKING:
    from opconform.backends.base import Backend
    from opconform.triage.looks import Inspection


@dataclass(frozen=True)
class WriteScripts(WorkerRequest[list[str]]):
    """Asks for the sources of stand-alone scripts that may show a failure, the shortest first."""

    case: Case
    result: Result
    timeout: float

    def run(self, backend: Backend | None, settings: CheckSettings) -> list[str]:
        from opconform.triage.repro import scripts

        assert backend is not None
        return scripts(backend, settings, self.case, self.result, self.timeout)


@dataclass(frozen=True)
class TryScript(WorkerRequest[str]):
    """Runs a script. The answer is "passed", "failed", or "raised" and the name of an exception."""

    source: str
    #: Unless this is 0, the process dies after so long.
    seconds: int = 0

    def run(self, backend: Backend | None, settings: CheckSettings) -> str:
        from opconform.triage.repro import try_script

        return try_script(backend, settings, self.source, self.seconds)


@dataclass(frozen=True)
class InspectErrors(WorkerRequest["Inspection | None"]):
    """Asks where a failing case's wrong elements lie, and what they look like."""

    case: Case

    def run(self, backend: Backend | None, settings: CheckSettings) -> Inspection | None:
        from opconform.triage.looks import inspect

        assert backend is not None
        return inspect(backend, settings, self.case)
