"""What the reports need beyond a `Summary`, gathered as the results stream past."""

from __future__ import annotations

import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from opconform.cases.vocabulary import NPU_FORMATS
from opconform.reports.facts import clipped
from opconform.reports.layers import layer_name
from opconform.reports.states import STATES, state_of
from opconform.reports.text import describe_failure, printable
from opconform.results.findings import Finding
from opconform.results.harm import error_size
from opconform.results.model import Result, Status
from opconform.results.summary import Summary

BINS = 20
CLOSEST = 10
#: The page's cases come in blocks of this many, so that no more are held in memory.
BLOCK = 2000
DETAIL_LENGTH = 2000
KNOWN_REASONS = 200

#: Stands for an infinite error, which JSON lacks. Finite ones end at 2.
INFINITE_ERROR = 3

_STATE_NUMBER = {state: number for number, state in enumerate(STATES)}
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def script_json(data: object) -> str:
    """JSON that cannot end the script element that holds it, or open a comment there."""
    return _encode(data).replace("<", "\\u003c")


class CellKey(NamedTuple):
    op: str
    dtype: str
    layout: str
    direction: str


class Census:
    """Writes each case to `rows` as [case, cell, state, closeness or detail, group, error], and keeps only totals.

    The group is a failure's finding, or the negated number of the reason for which the case was not checked.
    """

    def __init__(self, rows: IO[str], findings: Sequence[Finding], summary: Summary) -> None:
        self.rows = rows
        #: For each: its number, and a count for each of STATES.
        self.cells: dict[CellKey, tuple[int, list[int]]] = {}
        reasons = ((op, *why) for op, each in sorted(summary.coverage.items()) for why in each.unchecked)
        self.reasons = {reason: number for number, reason in enumerate(reasons, 1)}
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
        key = CellKey(result.op, result.dtype, layout, "backward" if result.backward else "forward")
        cell, counts = self.cells.get(key) or self.cells.setdefault(key, (len(self.cells), [0] * len(STATES)))
        state = _STATE_NUMBER[state_of(result)]
        counts[state] += 1
        case = result.case if result.case.isprintable() else printable(result.case)
        if result.status is Status.PASS:
            return case, cell, state, self._count_closeness(result.closeness, case)
        detail = clipped(describe_failure(result), DETAIL_LENGTH)
        if result.module or result.step:
            detail = f"in {printable(layer_name(result))}\n{detail}"
        if (known := result.known) is not None:
            detail = f"{result.status}, as expected: {printable(known)}\n{detail}"
            listed = known in self.known_reasons or len(self.known_reasons) < KNOWN_REASONS
            self.known_reasons[known if listed else "other reasons"] += 1
        elif result.inherited:
            detail = f"{result.status}, as on the baseline\n{detail}"
        if result.status.fails:
            return (
                case,
                cell,
                state,
                detail,
                self._finding_of.get(result.case, 0),
                min(error_size(result), INFINITE_ERROR),
            )
        why = self.reasons.get((result.op, result.status, result.reason or ""))
        return case, cell, state, detail, -(why or self.reasons.get((result.op, result.status, ""), 0))

    def _count_closeness(self, closeness: float | None, case: str) -> float | None:
        if closeness is None or not 0 <= closeness <= 1:
            return None
        self.histogram[min(int(round(closeness * BINS, 6)), BINS - 1)] += 1
        if len(self._closest) == CLOSEST:
            heapq.heappushpop(self._closest, (closeness, case))
        elif closeness:
            heapq.heappush(self._closest, (closeness, case))
        return closeness
