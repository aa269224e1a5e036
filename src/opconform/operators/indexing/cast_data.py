"""The values on which a cast from one dtype to another can go wrong. All of them have a defined result."""

from __future__ import annotations

import math

from opconform.cases.data import input_fill
from opconform.cases.model import Fill
from opconform.cases.vocabulary import DTYPES

#: For each floating-point dtype, its significant bits and the exponent of its smallest normal number.
_FORMATS = {
    "f64": (53, -1022),
    "f32": (24, -126),
    "f16": (11, -14),
    "bf16": (8, -126),
    "f8e4m3": (4, -6),
    "f8e5m2": (3, -14),
}


def cast_fill(data: str, source: str, target: str) -> Fill | None:
    """The fill of the source, for a kind of data."""
    if source == "bool":
        return None
    if target == "bool":
        return _for_truth(data, source)
    if not DTYPES[source].is_float:
        return _of_integers(data, source, target)
    return _between_floats(data, source, target) if DTYPES[target].is_float else _for_integers(data, source, target)


def _listed(dtype: str, *values: float) -> Fill:
    """Those of the values that the dtype has room for."""
    info = DTYPES[dtype]
    return Fill(
        "values", tuple(each for each in values if not math.isfinite(each) or info.lowest <= each <= info.highest)
    )


def _for_truth(data: str, source: str) -> Fill:
    """Values that are not zero, though they are once they are truncated or narrowed."""
    if not DTYPES[source].is_float:
        return _listed(source, 0, 1, 2, 0, 256, -1, 128, 0, 2**16, 2**32, -(2**63))
    bits, exponent = _FORMATS[source]
    if data == "special":
        return _listed(source, 0, math.nan, -0.0, math.inf, 2.0 ** (exponent - bits + 1), -math.inf, 0)
    return _listed(source, 0, 0.25, -0.0, -1, 256, 0, 2.0**exponent, 2.0**32, 1)


def _of_integers(data: str, source: str, target: str) -> Fill | None:
    low, high = int(DTYPES[source].lowest), int(DTYPES[source].highest)
    if target not in _FORMATS:
        return Fill("ints", (max(low, -300), min(high, 300))) if data == "small" else None
    edge = 2 ** _FORMATS[target][0]
    if data == "ties" and edge < high:
        return _listed(source, *(sign * (edge + step) for step in (1, 3, -1, 2, 5) for sign in (1, -1)), high)
    top = int(min(DTYPES[target].highest, 100 if data == "small" else high))
    return Fill("ints", (max(low, -top), min(high, top)))


def _for_integers(data: str, source: str, target: str) -> Fill:
    """A cast cuts off the fraction. Nothing is defined for a value beyond the target's range."""
    info = DTYPES[target]
    top = float(f"{0.87 * min(info.highest, DTYPES[source].highest):.3g}")  # rounding it to fp8 must not pass the end
    if data == "large":
        return Fill("uniform", (-top if info.lowest else 0, top))
    if data == "ties":
        halves = (0.5, 1.5, 2.5, 0.99999, 3, 96.5, -0.5, -0.0)
        return _listed(source, *halves, *((-1.5, -2.5, -0.99999, -7) if info.lowest else ()))
    return Fill("uniform", (-100 if info.lowest else 0, 100))


def _between_floats(data: str, source: str, target: str) -> Fill | None:
    (own_bits, own_exponent), (bits, exponent) = _FORMATS[source], _FORMATS[target]
    step, top = 2.0**-bits, DTYPES[target].highest
    if data == "ties" and own_bits > bits:  # halfway to an even and to an odd neighbour, just past it, and overflow
        past = step + 2.0 ** (1 - own_bits)
        brink = 2.0 ** math.floor(math.log2(top)) * step
        halves = (1 + step, 1 + 3 * step, 1 + past, 2 - step, top, top + brink / 2, top + brink, top * 2)
        return _listed(source, *(sign * each for each in halves for sign in (1, -1)), 0)
    if data == "small":  # subnormal in the narrower of the two
        size = float(f"{2.0 ** (max(exponent, own_exponent) + 1):.2g}")
        return Fill("uniform", (-size, size))
    if data == "large":
        size = min(float(f"{min(top, 1e300) * 1.1:.2g}"), DTYPES[source].highest)
        return Fill("uniform", (-size, size))
    return input_fill("special", source, copies=True) if data == "special" else None
