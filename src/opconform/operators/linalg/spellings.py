"""torch's other names for products of matrices."""

from __future__ import annotations

from functools import partial
from numbers import Number
from typing import Any

from opconform.operators.spellings import Found, Spellings, bound


def _of_ranks(ranks: tuple[int, int], left: Any, right: Any) -> Found:
    if (left.dim(), right.dim()) != ranks:
        raise TypeError("matmul takes ranks that this function does not")
    return bound("matmul", left, right)


def _mv(input: Any, vec: Any) -> Found:
    return _of_ranks((2, 1), input, vec)


def _dot(input: Any, tensor: Any) -> Found:
    return _of_ranks((1, 1), input, tensor)


def _vdot(input: Any, other: Any) -> Found:
    return _of_ranks((1, 1), input, other)


def _inner(input: Any, other: Any) -> Found:
    if not input.dim() or other.dim() not in (1, 2):
        raise TypeError("linear takes no such ranks")
    return bound("linear", input, other)


def _reflected(input: Any, other: Any) -> Found:
    return bound("matmul", other, input)


def _scaled(op: str, /, *args: Any, **kwargs: Any) -> Found:
    """Older programs give the scales by position, as in `distances.addmm_(1, -2, x, y)`."""
    scales = [each for each in args if isinstance(each, Number)]
    tensors = [each for each in args if not isinstance(each, Number)]
    return bound(op, *tensors, **dict(zip(("beta", "alpha"), scales)), **kwargs)


SPELLINGS = Spellings(
    native={
        **dict.fromkeys(("__matmul__", "linalg_matmul"), partial(bound, "matmul")),
        "__rmatmul__": _reflected,
        "mv": _mv,
        "dot": _dot,
        "vdot": _vdot,
        "inner": _inner,
        **{op: partial(_scaled, op) for op in ("addmm", "addmm_", "baddbmm", "baddbmm_")},
    },
)
