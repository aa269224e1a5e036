"""Checks an argument and gives its one spelling. A reader's `TypeError` continues the sentence "NAME must be ..."."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from opconform.cases.canonical import canonical_tensor, is_int, is_number, plain_number
from opconform.cases.model import DtypeName, TensorSpec

Reader = Callable[[Any], Any]


def tensor(value: Any) -> TensorSpec:
    if not isinstance(value, TensorSpec):
        raise TypeError("a tensor, such as f32[2,3,8,8]")
    return canonical_tensor(value)


def tensors(value: Any) -> tuple[TensorSpec, ...]:
    if not isinstance(value, (tuple, list)) or not value or not all(isinstance(each, TensorSpec) for each in value):
        raise TypeError("a tuple of one or more tensors, such as (f32[2,3], f32[2,4])")
    return tuple(map(canonical_tensor, value))


def dtype(value: Any) -> DtypeName:
    if not isinstance(value, DtypeName):
        raise TypeError("a dtype without quotes, such as f32")
    return value


def integer(value: Any) -> int:
    if not is_int(value):
        raise TypeError("a whole number")
    return value


def number(value: Any) -> float:
    if not is_number(value):
        raise TypeError("a number")
    return plain_number(value)


def flag(value: Any) -> bool:
    if type(value) not in (bool, int) or value not in (0, 1):
        raise TypeError("True or False")
    return bool(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name in quotes")
    return value


def integers(value: Any) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)) or not all(map(is_int, value)):
        raise TypeError("a tuple of whole numbers")
    return tuple(value)


def one_or_each(rank: int) -> Reader:
    """One whole number for all of `rank` axes, or one for each."""

    def read(value: Any) -> Any:
        if is_int(value):
            return value
        if not isinstance(value, (tuple, list)) or not all(map(is_int, value)):
            raise TypeError(f"a whole number, or a tuple of {rank}")
        return value[0] if len(value) == 1 else collapse(tuple(value), rank)

    return read


def optional(read: Reader) -> Reader:
    return lambda value: None if value is None else read(value)


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """A canonical per-axis argument, spelled out."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,) * rank


def collapse(values: Any, rank: int) -> Any:
    """(2,2) as 2, if it has the right length."""
    if isinstance(values, tuple) and len(values) == rank and len(set(values)) == 1 and values[0] is not None:
        return values[0]
    return values
