"""A verdict is the `Result` of one call, before the checker ties it to its case."""

from __future__ import annotations

from opconform.errors import describe_error
from opconform.results.model import Result, Status, Symptom


def wrong(symptom: Symptom, reason: str, tensor: str | None = None) -> Result:
    return Result(Status.WRONG, reason, symptom, tensor)


def raised(error: Exception, remark: str = "") -> Result:
    """The verdict on a backend that raised `error`. The `remark` follows the exception's text."""
    return Result(Status.ERROR, describe_error(error) + remark, exception=type(error).__name__)


class Stop(Exception):
    """Ends a call early, with its verdict."""

    def __init__(self, verdict: Result) -> None:
        super().__init__(verdict.reason)
        self.verdict = verdict

    def __reduce__(self) -> tuple[type[Stop], tuple[Result]]:
        return Stop, (self.verdict,)
