"""The values that suites give each operand: fills, the ranges of each function, and Python numbers."""

from __future__ import annotations

from math import inf, nan
from typing import Any

from opconform.cases.model import Fill
from opconform.cases.vocabulary import DTYPES

KINDS = ("signed", "whole", "close", "negative", "large", "small", "special", "special pairs", "extremes")

_POSITIVE = ("sqrt", "rsqrt", "log", "pow")
_SATURATING = ("exp", "sin", "cos", "erf", "tanh", "sigmoid")
#: Data on which their results are not the same throughout.
_MIXED = {"eq": "whole", "ne": "whole", "logical_not": "whole", "isfinite": "special"}
_DIVISORS = {"div": "other", "addcdiv": "tensor2", "reciprocal": "input"}
#: Their lengths share no factor, so that in a few hundred elements every one meets every other.
_SPECIALS = ((nan, inf, -inf, 0, -0.0, 1, -2), (nan, inf, -inf, 0, -0.0, 1, -1, 0.5), (nan, inf, -inf, 0, 1))
#: A few steps of each dtype at 1.
_NEAR_ONE = {"f64": 1e-15, "f32": 5e-7, "f16": 0.004, "bf16": 0.03}

_ROOTS = ((1e-37, 1e-35), (1e-44, 1e-39), (1e-7, 6e-5), (0.99, 1.01), (1, 6e4), (1e30, 3e38))
_PERIODS = ((-0.01, 0.01), (3.1, 3.2), (-100, 100), (-6e4, 6e4), (1e6, 1e9), (-1e30, 1e30))
#: Where each function's kernels change their method, saturate, overflow or underflow.
RANGES: dict[str, tuple[tuple[float, float], ...]] = {
    **dict.fromkeys(("sqrt", "rsqrt", "log", "reciprocal"), _ROOTS),
    **dict.fromkeys(("sin", "cos"), _PERIODS),
    "exp": ((-0.01, 0.01), (-20, 12), (10, 11.2), (-87, 88), (87, 89), (-110, -60)),
    "erf": ((-0.01, 0.01), (-1.1, 1.1), (-6, 6), (-30, 30)),
    "tanh": ((-0.01, 0.01), (-0.7, 0.7), (-12, 12), (-100, 100)),
    "sigmoid": ((-0.01, 0.01), (-20, 20), (-17, -8), (-86, -15), (-120, 120)),
}

_REAL_NUMBERS = (0.3, 2, -1.5, 0, 1, -1, 1e-5, 3000.5, inf, nan)
_COMPARED = (1, 0, -2, 0.5, 0.1, -0.0, inf, -inf, nan)
#: Python numbers beside floating-point tensors. Kernels have a path of their own for many exponents.
NUMBERS: dict[str, tuple[Any, ...]] = {
    "mul": (*_REAL_NUMBERS, 1e5, 1e-9),
    "div": (*_REAL_NUMBERS, 524288, 49),
    "pow": (2, 0.5, 3, -1, 0, 1, -0.5, -2, 4, 5, -3, 1.5, 0.3, 10, 2.0, -0.7, 17),
    "clamp": (-0.5, 0, 0.1, -1, 0.75, -inf, nan),
    "lerp": (0.3, 0.5, 0.999, 0.001, 0, 1, -0.5, 1.5),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge"), _COMPARED),
}


def real_numbers(op: str) -> tuple[Any, ...]:
    return NUMBERS.get(op, _REAL_NUMBERS)


def whole_numbers(op: str, dtype: str) -> tuple[Any, ...]:
    """Python integers that a tensor of this dtype holds, among them some that float32 and float64 do not."""
    if dtype == "bool":
        return (True, False)
    wanted = (2, 3, 0, 1, 7, 21) if op == "pow" else (2, -3, 1, 0, -1, 7, 2**24 + 1, 2**32 + 5, -(2**53) - 1)
    return tuple(each for each in wanted if DTYPES[dtype].lowest <= each <= DTYPES[dtype].highest)


def within(dtype: str, low: float, high: float) -> Fill | None:
    """As much of a range as the dtype holds. None if that is nothing."""
    info = DTYPES[dtype]
    low, high = max(low, info.lowest), min(high, info.highest)
    if low > high or (dtype == "f16" and max(-low, high) < 6e-8):
        return None
    return Fill("uniform", (low, high)) if info.is_float else Fill("ints", (int(low), int(high)))


def operand_fill(op: str, name: str, position: int, kind: str, dtype: str, common: str, salt: int) -> Fill | None:
    """For the operand at this position, which is promoted from `dtype` to `common`."""
    kind = _MIXED.get(op, kind) if kind == "signed" else kind
    if dtype == "bool":
        return Fill("values", (1,)) if _DIVISORS.get(op) == name and op != "reciprocal" else None
    if DTYPES[dtype].is_float:
        return _real_fill(op, name, position, kind, dtype, common, salt)
    if _DIVISORS.get(op) == name:  # an integer is never divided by 0, nor the lowest by -1
        if kind == "large" and dtype == common:
            return within(dtype, 1, DTYPES[dtype].highest ** 0.6)
        return within(
            dtype, *((-9, -2) if (salt % 2 or kind == "negative") and "u8" not in (dtype, common) else (1, 9))
        )
    if name == "exponent":
        low = -3 if kind == "negative" and common != "u8" else 0
        return within(dtype, low, 70 if kind == "large" and dtype == common else 5)
    if op in _POSITIVE and kind == "signed" and DTYPES[common].is_float:
        return within(dtype, 1, 9 if op == "pow" else 99)
    if DTYPES[common].is_float and (kind not in ("large", "close") or common == "f16"):
        return within(dtype, *((-3000, 3000) if kind == "large" else (-3, 3) if kind == "whole" else (-9, 9)))
    return _integer_fill(op, position, kind, dtype, salt)


def _integer_fill(op: str, position: int, kind: str, dtype: str, salt: int) -> Fill | None:
    """The default is the whole range, in which sums and products wrap round."""
    low, high = int(DTYPES[dtype].lowest), int(DTYPES[dtype].highest)
    if kind == "close":  # neighbours that a float lane cannot tell apart
        return Fill("ints", (high - 3, high))
    if kind in ("extremes", "special", "special pairs"):  # also values whose lower half is zero
        half = 2 ** (4 * DTYPES[dtype].size)
        return Fill("values", (low, high, 0, half, low + 1, 1, high // 2 + 1, -half if low else 3, 2)[: 8 - position])
    if kind in ("whole", "small", "negative") or (op == "pow" and kind == "signed"):
        return within(dtype, *((-2, 2) if kind == "whole" else (-9, 9)))
    return None


def _real_fill(op: str, name: str, position: int, kind: str, dtype: str, common: str, salt: int) -> Fill | None:
    is_narrow = "f16" in (dtype, common)
    if kind == "special":
        return Fill("special")
    if kind == "special pairs":
        return Fill("values", _SPECIALS[position])
    if name in ("exponent", "weight"):
        return Fill("ints", (-2, 3)) if kind in ("whole", "negative") else Fill("uniform", (-0.5, 1.5))
    if name == "max" and kind == "signed":
        return Fill("uniform", (-0.2, 1.5))
    if _DIVISORS.get(op) == name and kind in ("signed", "whole"):
        low, high = (-4, -1) if salt % 2 else (1, 4)
        return Fill("ints", (low, high)) if kind == "whole" else Fill("uniform", (low / 4, high / 4))
    if op in _POSITIVE and kind in ("signed", "large", "small"):
        return Fill("uniform", (0.05, 4) if kind == "signed" else (0, _size(kind, is_narrow)))
    if kind == "close" and op in _POSITIVE:  # any nearer, and a logarithm's bound would admit zero
        return Fill("uniform", (0.9, 1.1))
    if kind == "signed":
        return Fill("uniform", (-4, 4)) if op in _SATURATING else None
    if kind == "extremes":
        top, least = (6e4, 1e-7) if is_narrow else (3e38, 1e-40)
        return Fill("values", (top, -top, least, 1.5, -least, -0.75, top / 4, 3)[: (8, 7, 5)[position]])
    if kind in ("large", "small"):
        return Fill("uniform", (-_size(kind, is_narrow), _size(kind, is_narrow)))
    return {
        "whole": Fill("ints", (-2, 2)),
        "close": Fill("uniform", (1, 1 + _NEAR_ONE[dtype])),
        "negative": Fill("uniform", (-3, -0.1)),
    }.get(kind)


def _size(kind: str, is_narrow: bool) -> float:
    if kind == "large":
        return 300 if is_narrow else 1e9
    return 0.003 if is_narrow else 1e-12
