"""What was found of one call, before it becomes a case's result."""

from __future__ import annotations

from dataclasses import dataclass

from opconform.numerics.compare import Mismatch
from opconform.results.model import Status, Symptom, Worst


@dataclass
class Verdict:
    status: Status = Status.PASS
    reason: str | None = None
    symptom: Symptom | None = None
    tensor: str | None = None
    worst: Worst | None = None
    wrong: int | None = None
    elements: int | None = None
    also: list[str] | None = None
    error: float | None = None
    closeness: float | None = None
    #: The tensors behind `worst`, for one block at most.
    mismatch: Mismatch | None = None
    possible_cause: str | None = None


def wrong(symptom: Symptom, reason: str, tensor: str | None = None) -> Verdict:
    return Verdict(Status.WRONG, reason, symptom, tensor)


class Stop(Exception):
    """Ends a call early, with its verdict."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.reason)
        self.verdict = verdict

    def __reduce__(self) -> tuple[type[Stop], tuple[Verdict]]:
        return Stop, (self.verdict,)
