"""The kinds of data that suites draw, each as a fill for any dtype."""

from __future__ import annotations

from functools import cache

from opconform.cases.model import Fill
from opconform.cases.vocabulary import DTYPES, FP8

KINDS_OF_DATA = (
    *("signed", "whole", "ties", "positive", "negative", "offset", "large", "lowest", "small", "near eps", "constant"),
    *("minus infinity", "special", "huge spike", "vast spike", "nan spike", "infinite spike"),
)


@cache
def input_fill(data: str, dtype: str, *, copies: bool) -> Fill | None:
    """`copies` says that the operator does no arithmetic, so that its data may reach the ends of the range."""
    info = DTYPES[dtype]
    if dtype == "bool":
        return None
    if dtype in FP8:
        return {"large": Fill("uniform", (info.lowest, info.highest)), "special": Fill("special")}.get(data)
    if not info.is_float:
        low, high = int(info.lowest), int(info.highest)
        ranges = {"ties": (0, 2), "negative": (low, min(-1, high) if low else 9), "lowest": (low, low + 1)}
        ranges |= {"large": (high - 9, high)} if copies else {"whole": (0, 9)}
        if not copies and dtype == "i64":  # far past 32 bits, with sums that a double still holds
            ranges["whole range"] = (-(2**40), 2**40)
        default = None if copies or dtype == "u8" else (max(low, -9), 9)
        return (bounds := ranges.get(data, default)) and Fill("ints", bounds)
    top = 6e4 if dtype == "f16" else 3e38 if copies else 1e9
    top = 1e300 if dtype == "f64" and copies else top
    small = 1e-4 if dtype == "f16" else 1e-12
    return {
        "whole": Fill("ints", (-3, 3)),
        "ties": Fill("ints", (0, 1)),
        "positive": Fill("uniform", (0, 1)),
        "negative": Fill("uniform", (-2, -0.5)),
        "offset": Fill("normal", {"f16": (100, 1), "bf16": (30, 1)}.get(dtype, (1000, 0.5))),
        "large": Fill("uniform", (-top / 2, top)),
        "lowest": Fill("uniform", (-top, -top / 2)),
        "small": Fill("uniform", (-small, small)),
        "near eps": Fill("normal", (0, 0.003)),
        "constant": Fill("values", (3.3,)),
        "minus infinity": Fill("values", (*[float("-inf")] * 10, -1)),
        "special": Fill("special"),
        "huge spike": Fill("spikes", (6e4 if dtype == "f16" else 1e15 if dtype == "f64" else 1e9,)),
        "vast spike": Fill("spikes", (6e4 if dtype == "f16" else 1e30,)),
        "nan spike": Fill("spikes", (float("nan"),)),
        "infinite spike": Fill("spikes", (float("inf"),)),
    }.get(data)
