"""What a supervisor and its workers tell each other. No torch."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opconform.cases.model import Case
from opconform.specs.cost import case_cost


class Task(NamedTuple):
    """A case on its way to a worker. It stays pickled, since the supervisor rarely needs to look inside."""

    payload: bytes
    origin: str | None
    large: bool
    tensor_bytes: int
    working_bytes: int
    work: int

    @classmethod
    def of(cls, case: Case, origin: str | None = None) -> Task:
        cost = case_cost(case)
        payload = pickle.dumps(case, pickle.HIGHEST_PROTOCOL)
        return cls(payload, origin, cost.large, cost.tensor_bytes, cost.working_bytes, cost.work)

    def case(self) -> Case:
        return pickle.loads(self.payload)


class Errand(NamedTuple):
    """Has a worker return `function(backend, settings, *args)`. The function goes by name, as "module:function"."""

    function: str
    args: tuple[Any, ...] = ()


@dataclass
class Ready:
    """A worker's first message, if its backend started."""

    device: str = ""
    simulated: bool = False
    versions: dict[str, str] = field(default_factory=dict)
    switches: dict[str, Any] = field(default_factory=dict)
    declared: list[str] = field(default_factory=list)
    host_copies: float = 1.0


class Refusal(NamedTuple):
    """Instead of `Ready`, or of an errand's answer."""

    reason: str
