"""What the self-test asks of its workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from opconform.engine.messages import WorkerRequest
from opconform.engine.settings import CheckSettings
from opconform.results.model import Result

if TYPE_CHECKING:
    from opconform.backends.base import Backend


class LibraryKernel(NamedTuple):
    """Describes a fault or an alternative to a process that has no torch."""

    name: str
    kind: str
    ops: tuple[str, ...]
    summary: str


@dataclass(frozen=True)
class ListKernels(WorkerRequest[tuple[list[LibraryKernel], list[LibraryKernel]]]):
    """Asks for the faults and the alternatives."""

    def run(self, backend: Backend | None, settings: CheckSettings) -> tuple[list[LibraryKernel], list[LibraryKernel]]:
        from opconform.faults.library import alternatives, faults

        faulty, correct = (
            [LibraryKernel(each.name, each.kind, each.ops, each.summary) for each in variants]
            for variants in (faults(), alternatives())
        )
        return faulty, correct


@dataclass(frozen=True)
class CatchFault(WorkerRequest[Result | None]):
    """Asks for the result of the first case that catches a fault."""

    name: str
    #: The cases, pickled as in a `Task`.
    payloads: list[bytes]

    def run(self, backend: Backend | None, settings: CheckSettings) -> Result | None:
        from opconform.faults.trials import first_catch

        return first_catch(settings, self.name, self.payloads)


@dataclass(frozen=True)
class TryAlternatives(WorkerRequest[list[tuple[str, Result]]]):
    """Asks for each alternative's result on each case of its operators."""

    names: list[str]
    #: The cases, pickled as in a `Task`.
    payloads: list[bytes]

    def run(self, backend: Backend | None, settings: CheckSettings) -> list[tuple[str, Result]]:
        from opconform.faults.trials import try_alternatives

        return try_alternatives(settings, self.names, self.payloads)
