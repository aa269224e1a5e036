"""The `[checked]` table of an expectations file: what the recorded runs put to the test."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from opconform.cases.canonical import is_int
from opconform.cases.vocabulary import DTYPES
from opconform.errors import UsageError, suggest
from opconform.results.gate import BACKWARD, FORWARD, LARGER, Cell, Counts, Support

_SEEDS = "seeds"


@dataclass
class Record:
    seeds: list[int] = field(default_factory=list)
    support: Support = field(default_factory=Support)

    def with_run(self, seed: int, support: Support) -> Record:
        """A run of fewer cases says less than the record does, and does not replace it."""
        cells = Support()
        cells.update(self.support)
        for cell, counts in support.items():
            if sum(counts) * LARGER >= sum(cells.get(cell, Counts())):
                cells[cell] = counts
        return Record(sorted({*self.seeds, seed}), cells)

    def lines(self) -> list[str]:
        rows: dict[str, list[str]] = {}
        for cell in sorted(self.support, key=lambda each: (each.op, each.direction != FORWARD, each.dtype)):
            checked, declined = self.support[cell]
            if not checked:
                continue
            count = f'"{checked} of {checked + declined}"' if declined else checked
            rows.setdefault(f"{cell.op}.{cell.direction}", []).append(f"{cell.dtype} = {count}")
        return [
            "[checked]  # How many cases were checked. The gate turns red if the backend declines more of them.",
            f"{_SEEDS} = {self.seeds}",
            *(f"{key} = {{ {', '.join(cells)} }}" for key, cells in rows.items()),
        ]

    @classmethod
    def from_toml(cls, table: Any) -> Record:
        if not isinstance(table, dict):
            raise UsageError("it is a table, as `opconform expect` writes it")
        seeds, support = table.get(_SEEDS, []), Support()
        if not isinstance(seeds, list) or not all(map(is_int, seeds)):
            raise UsageError(f"{_SEEDS} takes a list of whole numbers")
        for op, directions in table.items():
            if op == _SEEDS:
                continue
            if not (op.isascii() and op.isidentifier() and isinstance(directions, dict)):
                raise UsageError(f"{op!r} should read like conv2d.forward = {{ f32 = 120 }}")
            for direction, cells in directions.items():
                if direction not in (FORWARD, BACKWARD) or not isinstance(cells, dict):
                    raise UsageError(f"{op}.{direction} should read like {op}.{FORWARD} = {{ f32 = 120 }}")
                for dtype, count in cells.items():
                    if dtype not in DTYPES:
                        raise UsageError(f"{op}.{direction}: unknown dtype {dtype!r}; {suggest(dtype, DTYPES)}")
                    support[Cell(op, direction, dtype)] = _counts(count, f"{op}.{direction}.{dtype}")
        return cls(seeds, support)


def _counts(value: Any, key: str) -> Counts:
    match = re.fullmatch(r"\s*(\d{1,12})(?:\s*of\s*(\d{1,12}))?\s*", str(value))
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise UsageError(f'{key} takes a count, such as 120 or "60 of 80"; not {value!r}')
    return Counts(int(match[1]), int(match[2] or match[1]) - int(match[1]))
