"""What a check from Python returns."""

from __future__ import annotations

from collections.abc import Sequence

from opconform.reports.text import SIMULATED, failure_note, plural, printable
from opconform.results.model import Result, Status

#: Failures that one message spells out.
SHOWN = 5


class Outcome(Result):
    """The worst result of a line, with all of them in `results`. It is true only if every case passed."""

    __slots__ = ("results", "simulated")

    def __init__(self, results: Sequence[Result], simulated: bool) -> None:
        super().__init__(**vars(min(results, key=_rank)))
        self.results, self.simulated = tuple(results), simulated

    def __bool__(self) -> bool:
        return self.status is Status.PASS

    def __str__(self) -> str:
        others = sorted((result for result in self.results if result.status is not Status.PASS), key=_rank)
        notes = [failure_note(result) for result in others[:SHOWN]]
        if len(self.results) > 1:
            notes.append(f"{len(self.results) - len(others):,} of {plural(len(self.results), 'case')} passed.")
        if not notes:
            notes.append(f"PASS  {printable(self.case)}")
        if self.simulated:
            notes.append(SIMULATED)
        return "\n".join(notes)


def _rank(result: Result) -> tuple[bool, ...]:
    return result.status is not Status.INVALID, not result.status.fails, result.status is Status.PASS
