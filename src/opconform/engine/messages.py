"""What a supervisor and its workers tell each other. No torch."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from opconform.cases.model import Case
from opconform.declaration.cost import case_cost, largest_tensor
from opconform.engine.settings import CheckSettings
from opconform.results.model import Result

if TYPE_CHECKING:
    from opconform.backends.base import Backend

Answer = TypeVar("Answer")


class Task(NamedTuple):
    """A case on its way to a worker. It stays pickled, since the supervisor rarely needs to look inside."""

    payload: bytes
    origin: str | None
    large: bool
    tensor_bytes: int
    working_bytes: int
    work: int
    op: str
    #: Of its largest tensor, results included.
    elements: int

    @classmethod
    def of(cls, case: Case, origin: str | None = None) -> Task:
        cost = case_cost(case)
        payload = pickle.dumps(case, pickle.HIGHEST_PROTOCOL)
        elements = min(max(map(largest_tensor, case.calls)), 2**62)
        return cls(
            payload, origin, cost.large, cost.tensor_bytes, cost.working_bytes, cost.work, case.last.op, elements
        )

    def case(self) -> Case:
        return pickle.loads(self.payload)


class Batch(NamedTuple):
    """Cases to check. The worker sends a `CaseReply` for each."""

    #: Each task's payload, and whether it is large.
    cases: list[tuple[bytes, bool]]
    #: What the worker tests itself with. See `Soundness.holds`.
    plain_calls: Mapping[str, Case | None]
    #: Whether the first case is the one that has just failed, to be run again in the worker as it is.
    is_retry: bool = False


class CaseReply(NamedTuple):
    """If any of the flags is set, the worker drops the rest of its batch."""

    result: Result
    #: Whether the process must be replaced.
    spent: bool = False
    out_of_memory: bool = False
    #: Whether the batch takes so long that another worker should get some of it.
    is_slow: bool = False


class WorkerRequest(ABC, Generic[Answer]):
    """Something for a worker to do. A supervisor makes it, so whatever needs torch is imported inside `run`."""

    @abstractmethod
    def run(self, backend: Backend | None, settings: CheckSettings) -> Answer:
        """Runs in the worker. `backend` is None in one that was started without."""


class Envelope(NamedTuple):
    """A request on its way to a worker."""

    request: WorkerRequest[Any]
    #: If these are given, a worker that is in doubt tests itself first. See `Soundness.holds`.
    plain_calls: Mapping[str, Case | None] | None = None
    #: A failing case that the request may run, which leaves the worker in doubt.
    failure: tuple[Case, Result] | None = None


@dataclass
class Ready:
    """A worker's first message, if its backend started."""

    device: str = ""
    simulated: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    switches: dict[str, Any] = field(default_factory=dict)
    declared: list[str] = field(default_factory=list)
    host_copies: float = 1.0


class RequestFailed(Exception):
    """A worker sends this instead of `Ready` or of an answer, if the work raised."""
