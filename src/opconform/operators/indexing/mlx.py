"""MLX's indexing, with torch's signatures."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from opconform.operators.mlx_bridge import lacks


def embedding(
    x: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    lacks(padding_idx is not None or scale_grad_by_freq, "padding_idx or scale_grad_by_freq")
    return weight[x]


def _require_alike(x: Any, dim: int, places: Any) -> None:
    """MLX broadcasts the other dimensions, where torch crops them."""
    lacks(not x.ndim or x.ndim != places.ndim, "index of another rank")
    lacks(any(x.shape[at] != places.shape[at] for at in range(x.ndim) if at != dim % x.ndim), "smaller index")


def gather(x: Any, dim: int, places: Any, sparse_grad: bool = False) -> Any:
    _require_alike(x, dim, places)
    return mx.take_along_axis(x, places, dim)


def scatter(x: Any, dim: int, places: Any, src: Any, reduce: str | None = None) -> Any:
    _require_alike(x, dim, places)
    lacks(
        reduce or getattr(src, "shape", None) != places.shape, "scatter that reduces, or of a source unlike its index"
    )
    return mx.put_along_axis(x, places, src, dim)


def index_select(x: Any, dim: int, places: Any) -> Any:
    lacks(not x.ndim, "take from a tensor without axes")
    return mx.take(x, places.reshape(places.size), dim)


def index_add(x: Any, dim: int, places: Any, source: Any, alpha: float = 1) -> Any:
    lacks(alpha != 1 or not x.ndim, "scaled or 0-d sum at indices")
    return x.at[(slice(None),) * (dim % x.ndim) + (places.reshape(places.size),)].add(source)


def _positions(subscripts: Any) -> Any:
    lacks(any(each.dtype in (mx.bool_, mx.uint8) for each in subscripts), "subscript that is a mask")
    return tuple(subscripts)


def subscript(x: Any, subscripts: Any) -> Any:
    return x[_positions(subscripts)]


def index_put(x: Any, subscripts: Any, values: Any, accumulate: bool = False) -> Any:
    if accumulate:
        return x.at[_positions(subscripts)].add(values)
    result = mx.array(x)
    result[_positions(subscripts)] = values
    return result


def _of_one_dtype(members: Any) -> Any:
    lacks(any(each.dtype != members[0].dtype for each in members), "type promotion by torch's rules")
    return list(members)


def cat(members: Any, dim: int = 0) -> Any:
    lacks(any(each.ndim != members[0].ndim for each in members), "empty member of another rank")
    return mx.concatenate(_of_one_dtype(members), dim)


def stack(members: Any, dim: int = 0) -> Any:
    return mx.stack(_of_one_dtype(members), dim)


def tile(x: Any, dims: tuple[int, ...]) -> Any:
    return mx.tile(x, dims)


def _diagonal(offset: int) -> int:
    lacks(abs(offset) >= 2**31 - 2**20, "diagonal near the end of 32 bits")
    return offset


def tril(x: Any, diagonal: int = 0) -> Any:
    return mx.tril(x, _diagonal(diagonal))


def triu(x: Any, diagonal: int = 0) -> Any:
    return mx.triu(x, _diagonal(diagonal))


def where(condition: Any, x: Any, other: Any) -> Any:
    lacks(not isinstance(x, mx.array) or not isinstance(other, mx.array), "type promotion by torch's rules")
    return mx.where(condition, *_of_one_dtype((x, other)))


def masked_fill(x: Any, mask: Any, value: Any) -> Any:
    value = value if isinstance(value, mx.array) else mx.array(value, x.dtype)
    return mx.where(mask, *_of_one_dtype((value, x)))


KERNELS = {
    "embedding": embedding,
    "gather": gather,
    "scatter": scatter,
    "index_select": index_select,
    "index_add": index_add,
    "index": subscript,
    "index_put": index_put,
    "cat": cat,
    "stack": stack,
    "tile": tile,
    "tril": tril,
    "triu": triu,
    "where": where,
    "masked_fill": masked_fill,
}
