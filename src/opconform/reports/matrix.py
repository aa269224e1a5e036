"""The page's matrix of operator by dtype by layout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from opconform.cases.vocabulary import DTYPES, LAYOUTS, NPU_FORMATS
from opconform.reports.census import STATES, Census
from opconform.results.model import FAILURES

#: The colour of each state. The page's style sheet has a class for each.
TONES = dict.fromkeys(STATES, "unchecked") | {"pass": "pass", "known": "known", "invalid": "fail"}
TONES |= {status.value: "fail" for status in FAILURES}


@dataclass
class Cell:
    tone: str
    #: Short enough for the cell, and in full.
    label: str
    counts: str


@dataclass
class Matrix:
    operators: list[str]
    #: For each dtype, the layouts that some case has.
    columns: dict[str, list[str]]
    cells: dict[tuple[str, str, str], Cell]


def in_order(names: Iterable[str], usual: Sequence[str] = (*DTYPES, *LAYOUTS, *NPU_FORMATS)) -> list[str]:
    return sorted(set(names), key=lambda name: (usual.index(name) if name in usual else len(usual), name))


def build_matrix(census: Census) -> Matrix:
    keys = census.cells
    dtypes = in_order(dtype for _, dtype, _ in keys)
    return Matrix(
        operators=sorted({op for op, _, _ in keys}),
        columns={dtype: in_order(layout for _, each, layout in keys if each == dtype) for dtype in dtypes},
        cells={key: _cell(counts) for key, (_, counts) in keys.items()},
    )


def _cell(numbers: list[int]) -> Cell:
    counts = {state: count for state, count in zip(STATES, numbers) if count}
    tones = {TONES[state] for state in counts}
    tone = next((each for each in ("fail", "known") if each in tones), "partial" if len(tones) > 1 else min(tones))
    label = f"{counts.get('pass', 0)}/{sum(numbers)}"
    return Cell(tone, label, ", ".join(f"{count:,} {state}" for state, count in counts.items()))
