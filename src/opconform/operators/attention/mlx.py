"""MLX's attention, with torch's signature."""

from __future__ import annotations

import math
from typing import Any

import mlx.core as mx

from opconform.operators.mlx_bridge import lacks


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    rank = query.ndim
    lacks(not rank == key.ndim == value.ndim <= 4, "attention on more than one batch of heads")
    query, key, value = (each.reshape((1,) * (4 - rank) + each.shape) for each in (query, key, value))
    is_broadcast = key.shape[:2] != value.shape[:2] or len(query) != len(key) or query.shape[1] < key.shape[1]
    lacks(is_broadcast, "attention that broadcasts")
    lacks(is_causal and query.shape[2] != key.shape[2], "causal mask that starts from the first key")
    lacks(attn_mask is not None and attn_mask.dtype not in (mx.bool_, query.dtype), "mask wider than the query")
    scale = 1 / math.sqrt(query.shape[3] or 1) if scale is None else scale
    is_inexact = query.dtype == mx.float64 and mx.array(scale, mx.float32).item() != scale
    lacks(is_inexact, "scale finer than float32")
    mask = "causal" if is_causal else attn_mask
    output = mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask=mask)
    return output.reshape(output.shape[4 - rank :])


KERNELS = {"scaled_dot_product_attention": attention}
