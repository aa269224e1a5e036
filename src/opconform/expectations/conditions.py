"""A condition on one feature of a call."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from opconform.cases.canonical import is_int, is_number, plain_number
from opconform.cases.model import Fill, literal
from opconform.errors import UsageError, suggest


def spelled(value: Any) -> str:
    """One text for a feature's value, whether it comes from a call or from a file."""
    if isinstance(value, (list, tuple)):
        return literal(tuple(map(plain_number, value)))
    return "".join(str(plain_number(value)).split()) if not isinstance(value, Fill) else str(value)


@dataclass(frozen=True)
class Condition:
    """Every part that is given must hold. A limit holds for a tuple if it holds for any of its items."""

    any_of: tuple[Any, ...] | None = None
    none_of: tuple[Any, ...] = ()
    min: float | None = None
    max: float | None = None
    multiple_of: int | None = None
    not_multiple_of: int | None = None

    def holds(self, value: Any) -> bool:
        texts = {spelled(value), value.kind} if isinstance(value, Fill) else {spelled(value)}
        if not texts.isdisjoint(map(spelled, self.none_of)):
            return False
        if self.any_of is not None and texts.isdisjoint(map(spelled, self.any_of)):
            return False
        if (self.min, self.max, self.multiple_of, self.not_multiple_of) == (None,) * 4:
            return True
        return any(is_number(item) and self._within(item) for item in (value if isinstance(value, tuple) else (value,)))

    def _within(self, number: float) -> bool:
        return (
            (self.min is None or number >= self.min)
            and (self.max is None or number <= self.max)
            and (self.multiple_of is None or number % self.multiple_of == 0)
            and (self.not_multiple_of is None or number % self.not_multiple_of != 0)
        )

    def widened(self, value: Any) -> Condition:
        """The nearest condition that also holds for `value`."""
        if self.holds(value):
            return self
        if self.any_of is not None:
            return replace(self, any_of=(*self.any_of, value))
        return Condition(min=min(self.min, value)) if self.min is not None and is_number(value) else Condition()

    def and_also(self, other: Condition) -> Condition:
        """Where both give the same part, `other`'s must be the tighter."""
        given = {name: value for name, value in vars(other).items() if value is not None}
        return replace(self, **{**given, "none_of": (*self.none_of, *other.none_of)})

    def to_toml(self) -> Any:
        def plain(values: tuple[Any, ...]) -> Any:
            items = [each if type(each) in (bool, int, float, str) else spelled(each) for each in values]
            return items[0] if len(items) == 1 else items

        table = {name: getattr(self, name) for name in _LIMITS if getattr(self, name) is not None}
        table |= {"not": plain(self.none_of)} if self.none_of else {}
        if self.any_of is None:
            return table
        return {**table, "in": plain(self.any_of)} if table else plain(self.any_of)

    @classmethod
    def from_toml(cls, data: Any) -> Condition:
        def listed(value: Any) -> tuple[Any, ...]:
            return tuple(value) if isinstance(value, list) else (value,)

        if not isinstance(data, dict):
            return cls(any_of=listed(data))
        for key, value in data.items():
            if key not in (*_LIMITS, "in", "not"):
                raise UsageError(f"unknown condition {key!r}; {suggest(key, (*_LIMITS, 'in', 'not'))}")
            if key in _LIMITS and not (is_number(value) if key in ("min", "max") else is_int(value) and value > 0):
                raise UsageError(
                    f"{key} takes {'a number' if key in ('min', 'max') else 'a whole number above 0'}, not {value!r}"
                )
        limits = {name: data[name] for name in _LIMITS if name in data}
        return cls(listed(data["in"]) if "in" in data else None, listed(data.get("not", [])), **limits)


_LIMITS = tuple(field.name for field in fields(Condition)[2:])
