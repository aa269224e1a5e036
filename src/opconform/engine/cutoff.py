"""Decides which of a run's cases still get their turn. No torch."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Collection, Mapping

from opconform.engine.messages import Task
from opconform.results.model import Result, Status

#: After so many crashes or hangs in a row, an operator's other cases wait until the end, and then run in a scattered
#: order: cases that follow each other are alike, and say little of the rest.
STREAK = 3
#: An operator is given up after so many hangs, or twice as many crashes, if they are nearly all of its results.
HANGS, NEARLY_ALL = 10, 0.85


class Cutoff:
    def __init__(self, seconds: float | None = None, failures: int | None = None, *, interrupts: bool = True) -> None:
        """`interrupts` says whether the cases that are running when the time is up are dropped."""
        self._end = time.monotonic() + (math.inf if seconds is None else seconds)
        self._failures_left = math.inf if failures is None else failures
        self._interrupts = interrupts
        #: The operators whose cases get no turn at present.
        self.held_back: set[str] = set()

    @property
    def is_stopped(self) -> bool:
        """Whether there have been enough failures."""
        return self._failures_left <= 0

    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def seconds_to_interrupt(self) -> float | None:
        return self.seconds_left() if self._interrupts else None

    def is_over(self) -> bool:
        return self.is_stopped or time.monotonic() >= self._end

    def must_interrupt(self) -> bool:
        return self._interrupts and self.is_over()

    def admits(self, task: Task) -> bool:
        return task.op not in self.held_back and not self.is_over()

    def count_failure(self) -> None:
        self._failures_left -= 1


class Losses:
    """Finds the operators of which nearly every case hangs or crashes."""

    def __init__(self, planned: Mapping[str, int], spared: Collection[str] = ()) -> None:
        """`planned` counts each operator's cases. Those of `spared` operators run whatever happens."""
        self._planned, self._spared = planned, spared
        self._streaks: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()
        self._hung: Counter[str] = Counter()
        self._survived: Counter[str] = Counter()
        self._survived_earlier: dict[str, int] = {}

    def count(self, result: Result, *, lost: bool) -> None:
        if lost:
            self._streaks[result.op] += 1
            self._lost[result.op] += 1
            self._hung[result.op] += result.status is Status.TIMEOUT
        elif result.status.checked and not result.is_stray_crash:
            self._streaks[result.op] = 0
            self._survived[result.op] += 1

    def should_wait(self, op: str) -> bool:
        """Asked in the first pass over the cases."""
        few_survived = self._survived[op] <= (1 - NEARLY_ALL) * self._planned.get(op, 0)
        if self._streaks[op] >= STREAK and few_survived and op not in self._spared:
            self._survived_earlier.setdefault(op, self._survived[op])
        return op in self._survived_earlier

    def is_hopeless(self, op: str) -> bool:
        """Asked in the scattered pass."""
        lost, survived = self._lost[op], self._survived[op] - self._survived_earlier[op]
        return lost + self._hung[op] >= 2 * HANGS and lost >= NEARLY_ALL * (lost + survived)
