"""The data of attention's suite, and its masks."""

from __future__ import annotations

import math

from opconform.cases.data import input_fill
from opconform.cases.model import Fill
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import DTYPES
from opconform.operators.attention.spec import KEY, QUERY, VALUE

#: `signed` lets a few keys lead each row, and `flat` gives all about the same weight. `offset` and `negative` move all
#: scores past the range of the exponential. The others change the values.
DATA = ("signed", "flat", "positive", "offset", "negative", "whole", "marked", "large", "small")
#: Masks that only hide keys, and so can have any dtype, and masks that are added.
HIDING = ("scattered", "padding", "left padding", "band", "masked rows")
ADDED = ("bias", "holes", "lowest")
#: A pattern is spelled out in the case's line.
_LONGEST_PATTERN = 300
#: The scores' mean for each kind of data. Without its scale, a product for `vast` is past the range of float16.
_SHIFTS = {"offset": 120, "negative": -120, "vast": 12_000, "vast negative": -12_000}


def _short(number: float) -> float:
    return float(f"{number:.2g}")


def data_fill(name: str, data: str, dtype: str, head_size: int, scale: float | None) -> Fill | None:
    # A score's deviation is the product of those of a query and a key, and this.
    gain = abs(scale) * math.sqrt(head_size) if scale and head_size else 1
    if name in (QUERY, KEY) and data in _SHIFTS:
        mean = _short(math.sqrt(abs(_SHIFTS[data]) / gain / math.sqrt(head_size or 1)))
        sign = -1 if name == QUERY and _SHIFTS[data] < 0 else 1
        return Fill("normal", (sign * mean, _short(min(2 / gain / mean, mean))))
    if name in (QUERY, KEY) and data == "whole":
        return Fill("ints", (-1, 1))
    if name == QUERY:
        top = _short((1 if data in ("flat", "positive", "marked") else 6) / gain)
        return Fill("uniform", (-top, top))
    if name == VALUE and data == "marked":  # the first key and the last
        return Fill("spikes", (1000,))
    if name == VALUE and data in ("large", "small", "huge spike"):
        return input_fill(data, dtype, copies=False)
    if name == GRADIENT and data in ("large", "huge spike"):  # so that the gradients fit a half
        return Fill("uniform", (-0.001, 0.001))
    if name in (VALUE, GRADIENT) and data in ("positive", "whole"):
        return input_fill(data, dtype, copies=False)
    return None


def _pattern(kind: str, keys: int) -> list[bool]:
    """Which keys are seen. It repeats, so a period other than `keys` moves it along from row to row."""
    keys = max(min(keys, _LONGEST_PATTERN), 2)
    if kind == "padding":
        return [True] * (keys - max(keys // 3, 1)) + [False] * max(keys // 3, 1) + [True] * (keys > 3)
    if kind == "left padding":  # whole tiles go by before the first key that counts
        return [False] * (keys - max(keys // 9, 1)) + [True] * max(keys // 9, 1)
    if kind == "band":
        return [True] * max(keys // 4, 1) + [False] * (keys + 1 - max(keys // 4, 1))
    if kind == "masked rows" and 2 * keys <= _LONGEST_PATTERN:
        return [False] * keys + [place % 5 != 3 for place in range(keys + keys * (keys < 20))]
    return [place in (0, 1, 3, 4, 5, 9, 11) for place in range(13)]


def mask_fill(kind: str, dtype: str, keys: int) -> Fill | None:
    if kind == "bias":
        return Fill("uniform", (-3, 3))
    if kind == "holes":
        return Fill("values", (0.5, -math.inf, -1, 2, 0, -math.inf, 1, -2.5, 1.5, -math.inf, -0.25))
    if kind == "lowest":  # as transformers libraries write a mask; no row is all of it
        lowest = DTYPES[dtype].lowest
        return Fill("values", (0, lowest, 0, 0, lowest, 0, 0) if keys > 1 else (0,))
    if kind == "scattered" and dtype == "bool":
        return None
    seen, hidden = (1, 0) if dtype == "bool" else (0, -math.inf)
    return Fill("values", tuple(seen if each else hidden for each in _pattern(kind, keys)))
