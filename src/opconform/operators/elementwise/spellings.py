"""torch's other names for the elementwise operators, and Python's operators."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.operators.elementwise.spec import OPERATORS
from opconform.operators.spellings import Found, NoComputation, Spellings, Translate, bound


def _plain(op: str, /, *args: Any, **kwargs: Any) -> Found:
    """NumPy's numbers count as Python's."""
    op, given = bound(op, *args, **kwargs)
    return op, {name: each.item() if isinstance(each, np.generic) else each for name, each in given.items()}


def _reflected(op: str, /, input: Any, other: Any, *args: Any, **kwargs: Any) -> Found:
    return _plain(op, other, input, *args, **kwargs)


def _sum(op: str, /, input: Any, *args: Any, **kwargs: Any) -> Found:
    """torch still takes alpha before the tensor, as old optimisers give it."""
    is_old = len(args) == 2 and isinstance(args[1], Tensor) and not isinstance(args[0], Tensor)
    return _plain(op, input, *(args[::-1] if is_old else args), **kwargs)


def _scaled(op: str, /, input: Any, *args: Any, **kwargs: Any) -> Found:
    """And `value` before the two tensors."""
    is_old = len(args) == 3 and not isinstance(args[0], Tensor)
    return _plain(op, input, *((*args[1:], args[0]) if is_old else args), **kwargs)


def _clamp(op: str, /, input: Any, min: Any = None, max: Any = None) -> Found:
    """Beside a number, torch takes a 0-d tensor for one too."""
    if min is not None and max is not None and isinstance(min, Tensor) != isinstance(max, Tensor):
        min, max = (each.item() if isinstance(each, Tensor) and not each.dim() else each for each in (min, max))
    return _plain(op, input, min, max)


def _clamp_max(op: str, /, input: Any, max: Any) -> Found:
    return _plain(op, input, max=max)


def _square(op: str, /, input: Any) -> Found:
    return bound(op, input, 2)


def _equality(op: str, /, input: Any, other: Any) -> Found:
    if not isinstance(other, (Tensor, int, float, complex, np.generic, np.ndarray)):
        raise NoComputation  # as in `x == None`, which Python answers
    return _plain(op, input, other)


def _on_booleans(op: str, /, *args: Any, **kwargs: Any) -> Found:
    """There the logical and the bitwise functions are the same."""
    if any(each.dtype != torch.bool for each in (*args, *kwargs.values())):
        raise TypeError("only on booleans is it one of our operators")
    return bound(op, *args, **kwargs)


_TRANSLATIONS = {
    **{each.name: _plain for each in OPERATORS},
    **dict.fromkeys(("add", "sub"), _sum),
    **dict.fromkeys(("addcmul", "addcdiv"), _scaled),
    **dict.fromkeys(("eq", "ne"), _equality),
    "clamp": _clamp,
}
_ALIASES = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "clamp_min": "clamp",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_PYTHON = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")},
    "truediv": "div",
    "and": "bitwise_and",
    "or": "bitwise_or",
}
_floored = partial(_plain, rounding_mode="floor")


def _table() -> dict[str, Translate]:
    same = {**{each.name: each.name for each in OPERATORS}, **_ALIASES}
    named: dict[str, tuple[Any, str]] = {name: (_TRANSLATIONS[op], op) for name, op in same.items()}
    named |= {"floor_divide": (_floored, "div"), "clamp_max": (_clamp_max, "clamp"), "square": (_square, "pow")}
    named |= {"logical_and": (_on_booleans, "bitwise_and"), "logical_or": (_on_booleans, "bitwise_or")}
    named |= {"bitwise_not": (_on_booleans, "logical_not")}
    twins = {each.name for each in OPERATORS if each.has_in_place}
    named |= {f"{name}_": (translate, f"{op}_") for name, (translate, op) in named.items() if op in twins}
    for symbol, op in _PYTHON.items():
        named |= {f"__{symbol}__": named[op], f"__i{symbol}__": named[f"{op}_"], f"__r{symbol}__": (_reflected, op)}
    named |= {"__floordiv__": named["floor_divide"], "__ifloordiv__": named["floor_divide_"]}
    named |= {"__rfloordiv__": (partial(_reflected, rounding_mode="floor"), "div"), "rsub": (_reflected, "sub")}
    named |= {"__invert__": named["bitwise_not"], "special_erf": named["erf"], "special_expit": named["sigmoid"]}
    # Multiplication and addition by a number on the left swap their operands before they reach a kernel.
    named |= {"__radd__": named["add"], "__rmul__": named["mul"]}
    return {name: partial(translate, op) for name, (translate, op) in named.items() if name not in _COMPOSITES}


#: `2 / x` is a reciprocal and a product, each with a rounding of its own.
_COMPOSITES = ("__rdiv__", "__rtruediv__")
SPELLINGS = Spellings(native=_table(), composites=_COMPOSITES)
