"""MLX's elementwise functions, with torch's signatures. MLX promotes by rules of its own, so no call may need that."""

from __future__ import annotations

from functools import partial
from typing import Any

import mlx.core as mx

from opconform.operators.mlx_bridge import lacks


def same_dtype(*operands: Any) -> list[Any]:
    """The operands, with each number as an array of the tensors' dtype."""
    dtypes = [each.dtype for each in operands if isinstance(each, mx.array)]
    lacks(any(each != dtypes[0] for each in dtypes), "promotion like torch's")
    kinds = (bool, int, float) if mx.issubdtype(dtypes[0], mx.floating) else (bool, int)
    for number in (each for each in operands if isinstance(each, (int, float))):
        lacks(type(number) not in (kinds[:1] if dtypes[0] == mx.bool_ else kinds), "promotion like torch's")
    return [mx.array(each, dtypes[0]) if isinstance(each, (int, float)) else each for each in operands]


def plain(name: str, *operands: Any, alpha: Any = 1) -> Any:
    lacks(alpha != 1, "alpha")
    return getattr(mx, name)(*same_dtype(*operands))


def real(name: str, x: Any) -> Any:
    lacks(not mx.issubdtype(x.dtype, mx.floating), "promotion like torch's")
    return getattr(mx, name)(x)


def scaled(name: str, x: Any, other: Any, rounding_mode: Any = None) -> Any:
    a, b = same_dtype(x, other)
    is_half = a.dtype in (mx.float16, mx.bfloat16)
    lacks(is_half and isinstance(other, (int, float)) and abs(b.item() - other) > 0, "float32 number beside a half")
    lacks(rounding_mode == "trunc", "division that truncates")
    is_true = name == "divide" and rounding_mode is None
    lacks(is_true and not mx.issubdtype(a.dtype, mx.floating), "promotion like torch's")
    return getattr(mx, "floor_divide" if rounding_mode else name)(a, b)


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    return mx.clip(*same_dtype(x, min, max))


_PLAIN = {
    **{name: name for name in ("add", "abs", "maximum", "minimum", "isfinite", "bitwise_and", "bitwise_or")},
    "sub": "subtract",
    "pow": "power",
    "neg": "negative",
    "logical_not": "logical_not",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_REAL = ("sqrt", "rsqrt", "reciprocal", "exp", "log", "sin", "cos", "erf", "tanh", "sigmoid")
KERNELS = {
    **{op: partial(plain, name) for op, name in _PLAIN.items()},
    **{op: partial(real, op) for op in _REAL},
    "mul": partial(scaled, "multiply"),
    "div": partial(scaled, "divide"),
    "clamp": clamp,
}
