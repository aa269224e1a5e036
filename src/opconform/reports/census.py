"""What the reports need beyond a `Summary`, gathered as the results stream past."""

from __future__ import annotations

import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from opconform.cases.vocabulary import NPU_FORMATS
from opconform.reports.facts import clipped
from opconform.reports.text import describe_failure, printable
from opconform.results.findings import Finding
from opconform.results.model import Result, Status

#: The statuses as the page tells them apart: a failure that was expected is "known".
STATES = (*(status.value for status in Status), "known")
BINS = 20
CLOSEST = 10
#: The page's cases come in blocks of this many, so that no more are held in memory.
BLOCK = 2000
DETAIL_LENGTH = 2000
KNOWN_REASONS = 200

_STATE_NUMBER = {status: number for number, status in enumerate(Status)}
_KNOWN = STATES.index("known")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def script_json(data: object) -> str:
    """JSON that cannot end the script element that holds it, or open a comment there."""
    return _encode(data).replace("<", "\\u003c")


class Census:
    """Writes each case to `rows` as [case, cell, state, closeness or detail, finding], and keeps only totals."""

    def __init__(self, rows: IO[str], findings: Sequence[Finding]) -> None:
        self.rows = rows
        #: For each operator, dtype and layout: its number, and a count for each of STATES.
        self.cells: dict[tuple[str, str, str], tuple[int, list[int]]] = {}
        self.histogram = [0] * BINS
        self.known_reasons: Counter[str] = Counter()
        self._closest: list[tuple[float, str]] = []
        self._finding_of = {case: number for number, each in enumerate(findings, 1) for case in each.members}

    @property
    def closest(self) -> list[tuple[float, str]]:
        return sorted(self._closest, reverse=True)

    def watch(self, results: Iterable[Result]) -> Iterator[Result]:
        block = []
        for result in results:
            block.append(self._count(result))
            if len(block) == BLOCK:
                self._write(block)
                block.clear()
            yield result
        self._write(block)

    def _write(self, block: list[tuple[object, ...]]) -> None:
        self.rows.write(f'<script type="application/json" class="rows">{script_json(block)}</script>\n')

    def _count(self, result: Result) -> tuple[object, ...]:
        layout = result.layout
        if result.formats and layout in NPU_FORMATS:  # the format that really ran, as in the coverage
            layout = next(iter(result.formats.values()))
        key = (result.op, result.dtype, layout)
        cell, counts = self.cells.get(key) or self.cells.setdefault(key, (len(self.cells), [0] * len(STATES)))
        state = _STATE_NUMBER[result.status] if result.known is None else _KNOWN
        counts[state] += 1
        case = result.case if result.case.isprintable() else printable(result.case)
        if result.status is Status.PASS:
            return case, cell, state, self._count_closeness(result.closeness, case)
        detail = clipped(describe_failure(result), DETAIL_LENGTH)
        if (known := result.known) is not None:
            detail = f"{result.status}, as expected: {printable(known)}\n{detail}"
            listed = known in self.known_reasons or len(self.known_reasons) < KNOWN_REASONS
            self.known_reasons[known if listed else "other reasons"] += 1
        return case, cell, state, detail, self._finding_of.get(result.case, 0)

    def _count_closeness(self, closeness: float | None, case: str) -> float | None:
        if closeness is None or not 0 <= closeness <= 1:
            return None
        self.histogram[min(int(closeness * BINS), BINS - 1)] += 1
        if len(self._closest) == CLOSEST:
            heapq.heappushpop(self._closest, (closeness, case))
        elif closeness:
            heapq.heappush(self._closest, (closeness, case))
        return closeness
