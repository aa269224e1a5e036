"""Finds the entries that are about a case, without trying each entry on each case."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from opconform.cases.layouts import layout_of
from opconform.cases.model import Call, Case
from opconform.expectations.conditions import Condition, spelled
from opconform.expectations.patterns import Pattern, matched_features
from opconform.expectations.table import union


class _Members:
    """For a part of an entry that lists names. A set of entries is an integer with a bit for each."""

    def __init__(self, lists: Iterable[frozenset[str] | None]) -> None:
        self._any = 0
        self._by_name: dict[str, int] = defaultdict(int)
        for number, names in enumerate(lists):
            self._any |= (names is None) << number
            for name in names or ():
                self._by_name[name] |= 1 << number

    def allowing(self, *names: str) -> int:
        return self._any | union(self._by_name.get(name, 0) for name in names)


class _Feature:
    """The conditions on one feature. Each is tried once on each value, and only while an entry depends on it."""

    def __init__(self) -> None:
        self.entries = 0
        self._conditions: dict[int, tuple[str, Condition]] = {}
        self._sharing: dict[str, int] = defaultdict(int)
        self._seen: dict[str, tuple[int, int]] = {}

    def add(self, number: int, condition: Condition) -> None:
        self.entries |= 1 << number
        self._conditions[number] = repr(condition), condition
        self._sharing[repr(condition)] |= 1 << number

    def refusing(self, value: Any, candidates: int) -> int:
        key = f"{type(value).__name__} {spelled(value)}"
        tried, refused = self._seen.get(key, (0, 0))
        while untried := candidates & self.entries & ~tried:
            name, condition = self._conditions[untried.bit_length() - 1]
            tried |= self._sharing[name]
            refused |= 0 if condition.holds(value) else self._sharing[name]
        self._seen[key] = tried, refused
        return refused


class PatternIndex:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._cases = _Members(each.cases for each in patterns)
        self._ops = _Members(each.ops for each in patterns)
        self._dtypes = _Members(each.dtypes for each in patterns)
        self._layouts = _Members(each.layouts for each in patterns)
        self._features: dict[str, _Feature] = defaultdict(_Feature)
        for number, pattern in enumerate(patterns):
            for name, condition in pattern.where.items():
                self._features[name].add(number, condition)

    def may_select(self, line: str, last_op: str) -> int:
        """Decided from the line's text, since parsing every passed case would slow the run."""
        return self._cases.allowing(line) & (-1 if ";" in line else self._ops.allowing(last_op))

    def selecting(self, case: Case, calls: Iterable[Call], candidates: int) -> int:
        """Those of the candidates that are about one of these calls of the case, whatever came of it."""
        return union(self._selecting(call, candidates & self._cases.allowing(case.id)) for call in calls)

    def _selecting(self, call: Call, candidates: int) -> int:
        candidates &= self._ops.allowing(call.op) & self._dtypes.allowing(call.dtype)
        layouts = {tensor.layout for tensor in call.all_tensors.values()}
        candidates &= self._layouts.allowing(*(name for text in layouts for name in (text, *layout_of(text).names)))
        known = matched_features(call) if candidates else {}
        for name, feature in self._features.items():
            if candidates & feature.entries:
                candidates &= ~(feature.refusing(known[name], candidates) if name in known else feature.entries)
        return candidates
