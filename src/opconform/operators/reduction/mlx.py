"""MLX's reductions, with torch's signatures. Its sort and topk give no indices, so only argsort is here."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from opconform.operators.mlx_bridge import lacks


def axes_of(x: Any, dim: Any) -> Any:
    return None if dim == () or not x.ndim else dim


def promoted(x: Any, dtype: Any) -> Any:
    """MLX would add integers up in 32 bits."""
    lacks(dtype is not None, "dtype argument")
    return x if mx.issubdtype(x.dtype, mx.floating) else x.astype(mx.int64)


def total(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return mx.sum(promoted(x, dtype), axes_of(x, dim), keepdim)


def mean(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    lacks(dtype is not None, "dtype argument")
    return mx.mean(x, axes_of(x, dim), keepdim)


def var(x: Any, dim: Any = None, correction: float = 1, keepdim: bool = False) -> Any:
    lacks(correction != int(correction), "fractional correction")
    return mx.var(x, axes_of(x, dim), keepdim, int(correction))


def amax(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return mx.max(x, axes_of(x, dim), keepdim)


def amin(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return mx.min(x, axes_of(x, dim), keepdim)


def argmax(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return mx.argmax(x, axes_of(x, dim), keepdim).astype(mx.int64)


def argmin(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return mx.argmin(x, axes_of(x, dim), keepdim).astype(mx.int64)


def any_true(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return mx.any(x, dim if x.ndim else None, keepdim).astype(mx.uint8 if x.dtype == mx.uint8 else mx.bool_)


def all_true(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    return mx.all(x, dim if x.ndim else None, keepdim).astype(mx.uint8 if x.dtype == mx.uint8 else mx.bool_)


def vector_norm(x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    lacks(dtype is not None, "dtype argument")
    if axes_of(x, dim) is None:
        return mx.linalg.norm(x.reshape(-1), ord, 0).reshape((1,) * x.ndim if keepdim else ())
    lacks(isinstance(dim, tuple), "vector norm over several axes")
    return mx.linalg.norm(x, ord, dim, keepdim)


def logsumexp(x: Any, dim: Any, keepdim: bool = False) -> Any:
    return mx.logsumexp(x, axes_of(x, dim), keepdim)


def cumsum(x: Any, dim: int, dtype: Any = None) -> Any:
    lacks(not x.ndim, "axis in a 0-d array")
    return mx.cumsum(promoted(x, dtype), dim)


def argsort(x: Any, dim: int = -1, descending: bool = False, stable: bool = False) -> Any:
    lacks(descending, "descending sort")
    lacks(not x.ndim, "axis in a 0-d array")
    return mx.argsort(x, dim).astype(mx.int64)


KERNELS = {
    "sum": total,
    "any": any_true,
    "all": all_true,
    **{
        each.__name__: each for each in (mean, var, amax, amin, argmax, argmin, vector_norm, logsumexp, cumsum, argsort)
    },
}
