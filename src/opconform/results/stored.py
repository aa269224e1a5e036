"""Between Python values and the strict JSON of a results folder, in which NaN and the infinities are strings."""

from __future__ import annotations

import math
from typing import Any, Literal, TypeVar, get_args

import msgspec

Spelled = Literal["nan", "inf", "-inf"]
#: An element of a tensor. Naming all three types keeps an integer from being read back as a float.
Element = bool | int | float

_SPELLINGS = get_args(Spelled)
#: The keys whose values may be spelled, and the keys of the objects that hold those.
_NUMBERS = ("error", "got", "expected", "bound")
_HOLDERS = ("worst", "result", "worst_result")

Stored = TypeVar("Stored")


def spelled(value: Any) -> Any:
    """The value as strict JSON can hold it."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def validated(data: Any, kind: type[Stored]) -> Stored:
    """Parsed JSON as an object of that `kind`. Unknown keys are ignored. Raises a ValueError that names the bad key.

    msgspec only validates. Its own parser refuses lone surrogates, which a kernel's error message may hold.
    """
    try:
        return msgspec.convert(_with_numbers(data), kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _with_numbers(data: Any) -> Any:
    if isinstance(data, list):
        return [_with_numbers(each) for each in data]
    if not isinstance(data, dict):
        return data
    numbers = {key: float(data[key]) for key in _NUMBERS if data.get(key) in _SPELLINGS}
    holders = {key: _with_numbers(data[key]) for key in _HOLDERS if key in data}
    return data | numbers | holders
