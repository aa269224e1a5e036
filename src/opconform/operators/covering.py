"""Covering arrays: few rows in which every combination of any few columns' values occurs."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any

#: Bits in which one value's score is kept, so that one addition scores all of a column's values.
_LANE = 16


def cover(axes: Mapping[str, Sequence[Any]], strength: int, rng: random.Random) -> Iterator[dict[str, Any]]:
    """Rows in which each combination of choices on any `strength` axes occurs."""
    names = sorted(axes, key=lambda name: -len(axes[name]))
    choices = [rng.sample(list(axes[name]), len(axes[name])) for name in names]  # so equal shapes get other rows
    for row in _array(tuple(map(len, choices)), min(strength, len(names))):
        yield {name: values[level] for name, values, level in zip(names, choices, row)}


@cache
def _array(levels: tuple[int, ...], strength: int) -> list[tuple[int, ...]]:
    """Greedy: each row starts from a combination that is still open, and each column then closes as many as it can."""
    rng = random.Random(0)
    if strength == 1:
        columns = [rng.sample([row % count for row in range(levels[0])], levels[0]) for count in levels]
        return list(zip(*columns))
    # For each column and each set of earlier ones: from their values to the column's values that are still open.
    tables: list[list[tuple[tuple[int, ...], Any, dict[Any, int]]]] = []
    for column, count in enumerate(levels):
        all_open = sum(1 << (_LANE * value) for value in range(count))
        tables.append([])
        for earlier in itertools.combinations(range(column), strength - 1):
            keys = itertools.product(*(range(levels[each]) for each in earlier))
            table: dict[Any, int] = {key if strength > 2 else key[0]: all_open for key in keys}
            tables[column].append((earlier, itemgetter(*earlier), table))
    rows = []
    for column, entries in enumerate(tables):
        for earlier, _, table in entries:
            for start in rng.sample(list(table), len(table)):
                while table[start]:
                    value = (table[start].bit_length() - 1) // _LANE
                    fixed = dict(zip((*earlier, column), (*(start if strength > 2 else (start,)), value)))
                    rows.append(_row(levels, tables, fixed, rng))
    return rows


def _row(levels: Sequence[int], tables: Sequence[Any], fixed: dict[int, int], rng: random.Random) -> tuple[int, ...]:
    row: list[int] = []
    for column, count in enumerate(levels):
        cells = [(table, key_of(row)) for _, key_of, table in tables[column]]
        if (value := fixed.get(column)) is None:
            scores = sum([table[key] for table, key in cells])
            value = max(range(count), key=lambda each: (scores >> (_LANE * each) & 0xFFFF) + rng.random())
        closed = ~(1 << (_LANE * value))
        for table, key in cells:
            table[key] &= closed
        row.append(value)
    return tuple(row)
