"""torch's other names for attention: the kernels among which it chooses."""

from __future__ import annotations

from typing import Any

from opconform.operators.attention.spec import ATTENTION
from opconform.operators.spellings import Found, Spellings, bound


def _fused(
    query: Any, key: Any, value: Any, mask: Any, dropout_p: float, is_causal: bool, scale: float | None
) -> Found:
    """Fused kernels take fewer heads of keys without being told."""
    if is_causal and mask is not None:
        raise TypeError("the operator takes a mask or is_causal, and not both")
    is_grouped = query.shape[-3] != key.shape[-3]
    return bound(ATTENTION.name, query, key, value, mask, dropout_p, is_causal, scale, is_grouped)


def _for_cpu(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Any = None,
    scale: float | None = None,
) -> Found:
    return _fused(query, key, value, attn_mask, dropout_p, is_causal, scale)


def _flash(
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Found:
    if is_causal and query.shape[-2] != key.shape[-2]:
        raise TypeError("this kernel aligns the last query with the last key")
    return _fused(query, key, value, None, dropout_p, is_causal, scale)


def _with_bias(
    query: Any,
    key: Any,
    value: Any,
    attn_bias: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Found:
    return _fused(query, key, value, attn_bias, dropout_p, is_causal, scale)


def _with_bias_and_flag(
    query: Any, key: Any, value: Any, attn_bias: Any, compute_log_sumexp: bool, *rest: Any, **named: Any
) -> Found:
    return _with_bias(query, key, value, attn_bias, *rest, **named)


def _plain(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    dropout_mask: Any = None,
    **named: Any,
) -> Found:
    if attn_mask is not None and not attn_mask.is_floating_point():
        raise TypeError("this kernel would add a bool mask as ones and zeros")
    return bound(ATTENTION.name, query, key, value, attn_mask, dropout_p, is_causal, **named)


SPELLINGS = Spellings(
    with_extras={
        "_scaled_dot_product_attention_math": _plain,
        "_scaled_dot_product_attention_math_for_mps": _plain,
        "_scaled_dot_product_flash_attention_for_cpu": _for_cpu,
        "_scaled_dot_product_flash_attention": _flash,
        "_scaled_dot_product_efficient_attention": _with_bias_and_flag,
        "_scaled_dot_product_cudnn_attention": _with_bias_and_flag,
        "_scaled_dot_product_fused_attention_overrideable": _with_bias,
    },
    composites=("multi_head_attention_forward",),
)
