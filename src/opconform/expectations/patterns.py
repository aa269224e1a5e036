"""One entry of an expectations file: which failures it covers, and why they are tolerated."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from opconform.cases.canonical import is_int, is_number
from opconform.cases.model import Call
from opconform.declaration.axes import SPATIAL
from opconform.declaration.features import BACKWARD, features
from opconform.declaration.registry import OPERATORS, select_operators
from opconform.errors import UsageError, suggest
from opconform.expectations.conditions import Condition
from opconform.expectations.names import LAYOUT_NAMES, feature_names, general_name, is_feature, tensor_names
from opconform.language import parse_line
from opconform.results.error_text import is_like
from opconform.results.model import FAILURES, OF_VALUES, Result, Symptom
from opconform.suites.targets import select_dtypes

MESSAGE, CASES, WORSE = "message", "cases", "worse"
#: In the order in which they are written: which cases, how they fail, how badly, how many, and why.
KEYS = (
    *("case", "op", "dtype", "layout", "backward", "where", "status", "symptom", "tensor", MESSAGE),
    *("max_error", CASES, WORSE, "varies", "reason"),
)


@dataclass(frozen=True)
class Pattern:
    """A part that is None matches anything."""

    statuses: frozenset[str]
    reason: str
    cases: frozenset[str] | None
    ops: frozenset[str] | None
    dtypes: frozenset[str] | None
    layouts: frozenset[str] | None
    tensors: frozenset[str] | None
    symptoms: frozenset[str] | None
    where: dict[str, Condition]
    messages: list[str] | None
    max_error: float | None
    #: How many failures it recorded in all, and how many of those above `max_error`, by their keys.
    counts: dict[str, int]
    #: Whether its counts change from run to run on the same data.
    varies: bool

    @property
    def is_blanket(self) -> bool:
        """Whether nothing but the status limits it."""
        parts = (self.cases, self.dtypes, self.layouts, self.tensors, self.symptoms, self.max_error)
        if any(part is not None for part in parts) or self.counts or (self.ops and self.ops != set(OPERATORS)):
            return False
        any_message = self.messages is None or any(not each.strip("* ") for each in self.messages)
        return any_message and all(each == Condition() for each in self.where.values())

    def is_worse(self, result: Result) -> bool:
        return self.max_error is not None and result.relative_error > self.max_error

    def admits(self, result: Result) -> bool:
        """Whether a case that the entry is about fails as the entry says."""
        if result.status not in self.statuses:
            return False
        if self.tensors is not None and result.tensor not in self.tensors:
            return False
        if self.symptoms is not None and result.symptom not in self.symptoms:
            return False
        if self.messages and result.symptom is None and not self._has_message(result):
            return False
        return self.max_error is None or result.symptom is None or self._holds_values(result)

    def _has_message(self, result: Result) -> bool:
        """A pattern may also be about what only the whole reason has, such as a crashed process's last output."""
        texts = {result.message, result.reason or ""}
        return any(is_like(pattern, text) for pattern in self.messages or () for text in texts)

    def _holds_values(self, result: Result) -> bool:
        if result.symptom not in OF_VALUES:
            return self.symptoms is not None
        if self.tensors is not None and not self.tensors.issuperset(result.also or ()):
            return False
        return WORSE in self.counts or not self.is_worse(result)

    @classmethod
    def from_toml(cls, entry: Any) -> Pattern:
        if not isinstance(entry, dict):
            raise UsageError("an entry is a table that starts with [[expect]]")
        for key in entry:
            if key not in KEYS:
                raise UsageError(f"unknown key {key!r}; {suggest(key, KEYS)} (arguments go under `where`)")
        if not isinstance(reason := entry.get("reason"), str) or not reason.strip():
            raise UsageError('an entry needs a reason, such as reason = "tracked as bug 123"')
        statuses = _names(entry, "status", sorted(map(str, FAILURES)))
        if not statuses:
            raise UsageError('an entry needs a status, such as status = "wrong"')
        lines, ops, dtypes = (_texts(entry, key) for key in ("case", "op", "dtype"))
        operators = frozenset(select_operators(ops)) if ops else None
        where = _conditions(entry.get("where", {}), operators)
        if "backward" in entry:
            if not isinstance(entry["backward"], bool):
                raise UsageError("backward takes true or false")
            where[BACKWARD] = Condition(any_of=(entry["backward"],))
        return cls(
            statuses,
            reason,
            frozenset(case.id for line in lines for case in parse_line(line)) if lines else None,
            operators,
            frozenset(select_dtypes(dtypes)) if dtypes else None,
            _names(entry, "layout", LAYOUT_NAMES),
            _names(entry, "tensor", tensor_names(operators)),
            _names(entry, "symptom", list(map(str, Symptom))),
            where,
            _texts(entry, MESSAGE) or None,
            *_limits(entry),
        )


def _limits(entry: dict[str, Any]) -> tuple[float | None, dict[str, int], bool]:
    max_error, varies = entry.get("max_error"), entry.get("varies", False)
    if max_error is not None and not (is_number(max_error) and max_error >= 0):
        raise UsageError(f"max_error takes a number from 0, such as 0.01 for 1%, or inf; not {max_error!r}")
    counts = {key: entry[key] for key in (CASES, WORSE) if key in entry}
    for key, count in counts.items():
        if not (is_int(count) and count >= 0):
            hint = "; a case line goes under `case`" * (key == CASES)
            raise UsageError(f"{key} takes a count, such as 12, not {count!r}{hint}")
    if WORSE in counts and max_error is None:
        raise UsageError(f"{WORSE} counts the failures above max_error, which the entry lacks")
    if not isinstance(varies, bool):
        raise UsageError("varies takes true or false")
    return max_error, counts, varies


def matched_features(call: Call) -> dict[str, Any]:
    """With the output's sizes, which for most operators follow from the others, so that the shrinker omits them."""
    known, shape = features(call), call.output_shape or ()
    if len(shape) != len(call.input.shape):
        return known
    outputs = {f"output {name}": size for name, size in zip(SPATIAL[::-1], shape[::-1]) if name in known}
    return outputs | known


def _texts(entry: dict[str, Any], key: str) -> list[str]:
    if key not in entry:
        return []
    items = entry[key] if isinstance(entry[key], list) else [entry[key]]
    if not items or not all(isinstance(item, str) and item.strip() for item in items):
        raise UsageError(f"{key} takes a text in quotes, or a list of them")
    return items


def _names(entry: dict[str, Any], key: str, known: Collection[str]) -> frozenset[str] | None:
    names = [name.strip() for name in _texts(entry, key)]
    names = [name if name in known else name.lower() for name in names]
    for name in names:
        if general_name(name) not in known:
            raise UsageError(f"unknown {key} {name!r}; {suggest(name, known)}")
    return frozenset(names) or None


def _conditions(table: Any, operators: frozenset[str] | None) -> dict[str, Condition]:
    if not isinstance(table, dict):
        raise UsageError("`where` is a table, such as where = { ceil_mode = true }")
    known, conditions = feature_names(operators), {}
    for key, value in table.items():
        name = key if general_name(key) in known else key.replace("_", " ")
        if not is_feature(name, operators):
            raise UsageError(f"unknown feature {key!r} under `where`; {suggest(key, known)}")
        conditions[name] = Condition.from_toml(value)
    return conditions
