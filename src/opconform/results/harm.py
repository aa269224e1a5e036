"""How much harm a failure does, so that the worst can come first."""

from __future__ import annotations

import math
from collections.abc import Iterable
from enum import IntEnum

from opconform.results.model import OF_VALUES, Result, Status, Symptom

#: A wrong value that is off by less than this share of the result's largest is a matter of precision.
SLIGHT_ERROR = 1e-4
_MEMORY_DAMAGE = (Symptom.MUTATION, Symptom.OVERWRITTEN, Symptom.ALIASED)


class Harm(IntEnum):
    CRASH = 0
    HANG = 1
    MEMORY_DAMAGE = 2
    WRONG_RESULT = 3
    EXCEPTION = 4
    PRECISION = 5

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")

    @classmethod
    def of(cls, result: Result) -> Harm:
        if result.status is not Status.WRONG:
            by_status = {Status.CRASH: cls.CRASH, Status.TIMEOUT: cls.HANG, Status.ERROR: cls.EXCEPTION}
            return by_status.get(result.status, cls.PRECISION)
        if result.symptom in _MEMORY_DAMAGE:
            return cls.MEMORY_DAMAGE
        is_rounded = result.worst is not None and result.worst.bound > 0  # an exact result has no precision to lose
        return cls.PRECISION if is_rounded and error_size(result) < SLIGHT_ERROR else cls.WRONG_RESULT


def error_size(result: Result) -> float:
    """`relative_error`. A result of the wrong shape or dtype is all error."""
    if result.symptom in OF_VALUES:
        return result.relative_error
    return float(result.symptom in (Symptom.SHAPE, Symptom.DTYPE, Symptom.TYPE))


def worst_of(results: Iterable[Result]) -> Result:
    """The one with the largest error, or among equals the shortest line."""

    def size(result: Result) -> tuple[float, float, int, str]:
        distance = abs(result.worst.got - result.worst.expected) if result.worst else 0
        return -error_size(result), -distance if math.isfinite(distance) else -math.inf, len(result.case), result.case

    return min(results, key=size)
