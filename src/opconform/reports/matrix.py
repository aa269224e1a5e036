"""The page's matrix: each family and each operator, by dtype and by layout."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opconform.cases.vocabulary import DTYPES, LAYOUTS, NPU_FORMATS
from opconform.declaration.registry import OPERATORS
from opconform.reports.census import Census
from opconform.reports.states import FAILING, STATES, TONES

#: With more operators than this, a family without failures starts folded.
MANY_OPERATORS = 40

#: The filter that a column stands for, such as ("dtype", "f16").
Column = tuple[str, str]


@dataclass
class MatrixCell:
    tone: str
    #: Short enough for the cell, and in full.
    label: str
    counts: str


@dataclass
class Family:
    cells: dict[Column, MatrixCell]
    operators: dict[str, dict[Column, MatrixCell]]
    folded: bool


@dataclass
class Matrix:
    columns: list[Column]
    families: dict[str, Family]


def family_of(op: str) -> str:
    return OPERATORS[op].family if op in OPERATORS else "other"


def in_order(names: Iterable[str], usual: Sequence[str] = (*DTYPES, *LAYOUTS, *NPU_FORMATS)) -> list[str]:
    return sorted(set(names), key=lambda name: (usual.index(name) if name in usual else len(usual), name))


def build_matrix(census: Census) -> Matrix:
    by_op: dict[str, dict[Column, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for key, (_, numbers) in census.cells.items():
        for column in (("dtype", key.dtype), ("layout", key.layout)):
            by_op[key.op][column] += Counter(dict(zip(STATES, numbers)))
    columns = [("dtype", name) for name in in_order(key.dtype for key in census.cells)]
    columns += [("layout", name) for name in in_order(key.layout for key in census.cells)]
    families = {}
    for family in sorted(set(map(family_of, by_op))):
        rows = {op: by_op[op] for op in sorted(by_op) if family_of(op) == family}
        totals = {column: sum((row.get(column, Counter()) for row in rows.values()), Counter()) for column in columns}
        fails = any(state in counts for counts in totals.values() for state in FAILING)
        operators = {op: _cells(row) for op, row in rows.items()}
        families[family] = Family(_cells(totals), operators, len(by_op) > MANY_OPERATORS and not fails)
    return Matrix(columns, families)


def _cells(row: dict[Column, Counter[str]]) -> dict[Column, MatrixCell]:
    return {column: _cell(counts) for column, counts in row.items() if counts}


def _cell(counts: Counter[str]) -> MatrixCell:
    """It takes the colour of its worst state, and shows how many cases fail."""
    present = [state for state in STATES if counts[state]]
    tone = TONES[present[0]]
    failed = sum(counts[state] for state in FAILING)
    label = short_count(failed) if failed else {"known": "k", "inherited": "i", "unchecked": "\u2013"}.get(tone, "")
    if tone == "unchecked" and counts["pass"]:
        tone, label = "partial", ""
    return MatrixCell(tone, label, ", ".join(f"{counts[state]:,} {state}" for state in present))


def short_count(count: int) -> str:
    return str(count) if count < 1000 else f"{count // 1000}k"
