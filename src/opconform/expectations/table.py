"""A run's cases as a table of features. A set of cases is an integer, with one bit for each."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

from opconform.cases.canonical import is_int, is_number
from opconform.expectations.conditions import Condition, spelled

MODULI = (2, 4, 8, 16, 32, 64, 128)


def union(sets: Iterable[int]) -> int:
    return reduce(operator.or_, sets, 0)


def sets_by_key(keys: Sequence[Hashable]) -> dict[Any, int]:
    """For each key other than None, the cases that have it."""
    bits: dict[Hashable, bytearray] = {}
    for row, key in enumerate(keys):
        if key is not None:
            if key not in bits:
                bits[key] = bytearray(len(keys) // 8 + 1)
            bits[key][row // 8] |= 1 << row % 8
    return {key: int.from_bytes(each, "little") for key, each in bits.items()}


def rows_of(cases: int) -> list[int]:
    return [row for row, bit in enumerate(reversed(f"{cases:b}")) if bit == "1"]


def _numbers(value: Any) -> list[float]:
    return [item for item in (value if isinstance(value, tuple) else (value,)) if is_number(item) and item == item]


class Column:
    """One feature. The cases that lack it meet no condition on it."""

    def __init__(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        self.name = name
        texts = [spelled(row[name]) if name in row else None for row in rows]
        values = {text: row[name] for text, row in zip(texts, rows) if text is not None}
        #: Each value, with the cases that have it.
        self.values = [(values[text], cases) for text, cases in sorted(sets_by_key(texts).items())]
        self.present = union(cases for _, cases in self.values)
        numeric = [(items, cases) for value, cases in self.values if (items := _numbers(value))]
        self.is_scalar = not any(isinstance(value, tuple) for value, _ in self.values)
        #: Each limit, with the cases that meet it. The tightest comes first.
        self.minima = _running_unions([(max(items), cases) for items, cases in numeric], descending=True)
        self.maxima = _running_unions([(min(items), cases) for items, cases in numeric], descending=False)
        whole = [(value, cases) for value, cases in self.values if is_int(value)] if self.is_scalar else []
        #: Conditions on the remainder, with their cases.
        self.remainders = [
            (condition, union(cases for value, cases in whole if (value % modulus == 0) == divides))
            for modulus in (MODULI if len(whole) > 3 else ())
            for divides, condition in (
                (True, Condition(multiple_of=modulus)),
                (False, Condition(not_multiple_of=modulus)),
            )
        ]

    def tests(self) -> Iterator[int]:
        """The sets that one simple condition can pick out."""
        for _, cases in self.values:
            yield from (cases, self.present & ~cases)
        yield from (cases for _, cases in (*self.minima, *self.maxima, *self.remainders))


def _running_unions(numbers: list[tuple[float, int]], *, descending: bool) -> list[tuple[float, int]]:
    ordered = sorted(numbers, key=lambda each: each[0], reverse=descending)
    return list(
        dict(zip((each[0] for each in ordered), accumulate((each[1] for each in ordered), operator.or_))).items()
    )
