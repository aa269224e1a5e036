"""Tells whether two failures are of one kind and of one size."""

from __future__ import annotations

from typing import NamedTuple

from opconform.results.error_text import cause
from opconform.results.model import OF_VALUES, Result, Status, Symptom

#: While a case shrinks, its error may fall by this factor in all. One that falls by the second is another error.
SHRINKING_LOSS, VANISHING_LOSS = 10, 100


class Kind(NamedTuple):
    status: Status
    symptom: Symptom | None
    tensor: str | None
    #: An exception's or a crash's words, or the precision that explains the error.
    message: str

    @classmethod
    def of(cls, result: Result) -> Kind:
        symptom = Symptom.VALUES if result.symptom is Symptom.STATISTICS else result.symptom
        if result.status in (Status.ERROR, Status.CRASH):
            return cls(result.status, symptom, result.tensor, cause(result.message))
        return cls(result.status, symptom, result.tensor, result.precision or "")


class Way:
    """The way in which one case failed, to hold the results of experiments against."""

    def __init__(self, result: Result) -> None:
        self.kind = Kind.of(result)
        self._lower_precision = result.lower_precision
        self._is_of_odd_indices = result.has_odd_indices
        self._of_values = result.symptom in OF_VALUES
        self._error = min(result.relative_error, 1) if self._of_values else 0.0

    def is_kept(self, result: Result) -> bool:
        """Whether a smaller case may stand for it."""
        if self._may_be_rounding(result):
            return False
        return Kind.of(result) == self.kind and result.relative_error >= self._error / SHRINKING_LOSS

    def persists(self, result: Result) -> bool:
        """Whether the result shows this failure, perhaps beside others."""
        if self._of_values:
            # Rounding errors beside a plain fault are another matter, and so is a plain fault beside them.
            alike = result.status is self.kind.status or self.kind.status is Status.IMPRECISE
            return alike and result.symptom in OF_VALUES and not (self.is_gone(result) or self._may_be_rounding(result))
        return result.status is Status.CRASH if self.kind.status is Status.CRASH else Kind.of(result) == self.kind

    def _may_be_rounding(self, result: Result) -> bool:
        """Where this failure cannot be."""
        return bool(result.possible_cause) and not self._lower_precision

    def is_gone(self, result: Result) -> bool:
        """Whether the result would show this failure if it were there. A crash, for one, hides a wrong value."""
        if result.status is Status.PASS:
            return True
        if self._is_of_odd_indices or result.has_odd_indices:  # any other failure is reported before that one
            return not self._is_of_odd_indices
        if result.symptom not in OF_VALUES:
            return self.kind.symptom is None and result.symptom is not None
        if not self._of_values or self.kind.tensor not in (result.tensor, *(result.also or ())):
            return True
        loss = VANISHING_LOSS if result.status is self.kind.status else SHRINKING_LOSS
        return result.relative_error < self._error / loss
