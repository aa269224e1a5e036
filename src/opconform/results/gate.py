"""The regressions that only a whole run shows: more failures than were recorded, or less that could be checked."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opconform.results.model import Result, Status

FORWARD, BACKWARD = "forward", "backward"
_DECLINED = (Status.UNSUPPORTED, Status.FALLBACK, Status.SKIPPED)
#: A run with this many times the recorded cases is of a larger suite.
LARGER = 1.1


class Cell(NamedTuple):
    op: str
    direction: str
    dtype: str


class Counts(NamedTuple):
    checked: int = 0
    declined: int = 0


class Support(dict[Cell, Counts]):
    """How many cases were checked, and how many the backend declined or could not run."""

    def __init__(self, results: Iterable[Result] = ()) -> None:
        for result in results:
            self.add(result)

    def add(self, result: Result) -> None:
        checked, declined = result.status.checked, result.status in _DECLINED
        if checked or declined:
            backward = result.tried_backward if checked else result.backward
            cell = Cell(result.op, BACKWARD if backward else FORWARD, result.dtype)
            before = self.get(cell, Counts())
            self[cell] = Counts(before.checked + checked, before.declined + declined)

    def cases_of(self, ops: Sequence[str]) -> int:
        """No `ops` means all."""
        return sum(sum(counts) for cell, counts in self.items() if not ops or cell.op in ops)

    def to_json(self) -> dict[str, list[int]]:
        return {" ".join(cell): list(counts) for cell, counts in self.items()}

    @classmethod
    def from_json(cls, data: dict[str, list[int]]) -> Support:
        support = cls()
        support.update({Cell(*key.split()): Counts(*map(int, counts)) for key, counts in data.items()})
        return support


@dataclass(frozen=True)
class Tally:
    """How many failures an entry of an expectations file recorded, and how many it met in this run."""

    #: The entry's position in its file, and its name for a reader.
    number: int
    label: str
    #: The entry's key that holds the count.
    key: str
    ops: list[str]
    recorded: int
    found: int
    #: Whether the same cases must fail as then: the data is the same, and the failures are no matter of luck.
    exact: bool

    def limit(self, growth: float) -> int:
        if self.exact and growth < LARGER:
            return self.recorded
        likely = self.recorded * max(growth, 1)
        return math.ceil(likely + 3 * math.sqrt(likely) + 2)


def summed(tallies: Iterable[Tally]) -> list[Tally]:
    """Of several shards."""
    totals: dict[tuple[int, str], Tally] = {}
    for each in tallies:
        earlier = totals.get((each.number, each.key))
        totals[each.number, each.key] = replace(each, found=each.found + earlier.found) if earlier else each
    return list(totals.values())


def regressions(recorded: Support, now: Support, tallies: Iterable[Tally]) -> list[str]:
    found = lost_support(recorded, now)
    for each in tallies:
        before = recorded.cases_of(each.ops)
        if each.found > each.limit(now.cases_of(each.ops) / before if before else 1):
            how = "fail" if each.key == "cases" else "fail by more than its max_error"
            found.append(f"{each.found:,} cases {how}, where {each.recorded:,} were recorded, under {each.label}")
    return found


def lost_support(recorded: Support, now: Support) -> list[str]:
    """Fewer cases alone may be a smaller suite, and more declined ones alone a larger. Both together are a loss."""
    lost: dict[tuple[str, str], list[Cell]] = {}
    for cell, before in sorted(recorded.items()):
        if cell in now and now[cell].declined > before.declined and now[cell].checked < before.checked:
            lost.setdefault((cell.op, cell.direction), []).append(cell)
    return [
        f"{op}, {direction}, in {', '.join(cell.dtype for cell in cells)}: "
        f"{sum(now[cell].declined for cell in cells):,} cases are unsupported or otherwise not checked, "
        f"where {sum(recorded[cell].declined for cell in cells):,} were recorded"
        for (op, direction), cells in lost.items()
    ]
