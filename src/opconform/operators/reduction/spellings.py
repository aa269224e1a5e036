"""torch's other names for the reductions."""

from __future__ import annotations

from functools import partial
from typing import Any

from opconform.operators.spellings import Found, Spellings, bound


def _extreme(whole: str, pairwise: str, input: Any, other: Any = None) -> Found:
    if other is None:
        return bound(whole, input)
    if not hasattr(other, "dtype"):
        raise TypeError("along a dim it returns indices too, and gives all of the gradient to one of equal values")
    return bound(pairwise, input, other)


def _norm(input: Any, p: Any = "fro", dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Found:
    if p == "fro" and isinstance(dim, (tuple, list)) and len(dim) > 2:
        raise TypeError("the Frobenius norm has at most two dimensions")
    return bound("vector_norm", input, 2 if p in ("fro", None) else p, dim, keepdim, dtype)


def _linalg_norm(input: Any, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Found:
    count = input.dim() if dim is None else len(dim) if isinstance(dim, (tuple, list)) else 1
    is_frobenius = count == 2 and ord in (None, "fro")
    if not (is_frobenius or (count == 1 and ord != "fro") or (ord is None and dim is None)):
        raise TypeError("it is a norm of matrices")
    return bound("vector_norm", input, 2 if ord in (None, "fro") else ord, dim, keepdim, dtype)


SPELLINGS = Spellings(
    native={
        "max": partial(_extreme, "amax", "maximum"),
        "min": partial(_extreme, "amin", "minimum"),
        "norm": _norm,
        "linalg_norm": _linalg_norm,
        "linalg_vector_norm": partial(bound, "vector_norm"),
        "special_logsumexp": partial(bound, "logsumexp"),
    },
    composites=("normalize",),
)
