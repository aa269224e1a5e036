"""Faulty attention, for the self-test."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opconform.operators.attention.spec import ATTENTION, KEY, MASK, QUERY, VALUE, scale_of
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    TORCH_PULL,
    as_dense,
    as_tf32,
    backward_summed_in_half,
    backward_with,
    cache_key,
    forward_with,
    has_tail,
    last_cached,
    output_with,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault

attention_fault = partial(fault, ATTENTION.name)
FLASH_ISSUE = GITHUB + "Dao-AILab/flash-attention/issues/"


def _line(dtype: str, query: str, key: str, rest: str = "") -> str:
    return f"{ATTENTION.name}({dtype}{query}, {dtype}{key}, {dtype}{key}{rest and ', '}{rest})"


def _lengths(call: Invocation) -> tuple[int, int]:
    return call.query.shape[-2], call.key.shape[-2]


def _bias(call: Invocation) -> Tensor:
    """What the mask or `is_causal` adds to the scores, with an entry for each query and key."""
    mask, zeros = call.attn_mask, torch.zeros(_lengths(call), dtype=torch.float64)
    mask = torch.ones_like(zeros, dtype=torch.bool).tril() if call.is_causal else mask
    if mask is None:
        return zeros
    return torch.where(mask, zeros, -math.inf) if mask.dtype == torch.bool else zeros + mask.detach()


def _with_bias(call: Invocation, change: Any, *, when: object) -> Any:
    """The forward pass sees `change(bias, query positions, key positions)`."""
    queries, keys = _lengths(call)

    def changed(_: Any) -> Tensor:
        return change(_bias(call), torch.arange(queries)[:, None], torch.arange(keys))

    return forward_with(call, when=when, attn_mask=changed, is_causal=False)


def _seeing(call: Invocation, sees: Any, *, when: object) -> Any:
    """The forward pass has the causal mask `sees(query positions, key positions)`."""
    return _with_bias(call, lambda _, i, j: sees(i, j), when=when and call.is_causal)


def _group(call: Invocation) -> int:
    return ATTENTION.group(call.args) or 1


@attention_fault(kind="tail", witness=_line("bf16", "[1,2,16,64]", "[1,2,1025,64]"))
def attention_bfloat16_loses_last_key(call: Invocation) -> Any:
    """In bfloat16, one key that is left over after 1,024 or more is never read."""
    keys = call.key.shape[-2]
    when = call.query.dtype == torch.bfloat16 and keys > 1024 and keys % 1024 == 1
    return _with_bias(call, lambda bias, _, j: bias.masked_fill(j == keys - 1, -math.inf), when=when)


@attention_fault(kind="tail", witness=_line("f16", "[1,1,2,64]", "[1,1,65,64]"))
def attention_tail_keys_score_zero(call: Invocation) -> Any:
    """Without a mask, the zeros that fill the last tile of 64 half keys count as keys."""
    keys = call.key.shape[-2]
    when = call.query.dtype in HALVES and has_tail(keys, 64) and call.attn_mask is None and not call.is_causal
    filled = partial(torch.constant_pad_nd, pad=(0, 0, 0, -keys % 64))
    return forward_with(call, when=when, key=filled, value=filled)


@attention_fault(kind="tail", witness=_line("f16", "[1,1,2,72]", "[1,1,3,72]"))
def attention_head_size_tail_dropped(call: Invocation) -> Any:
    """Past a head size of 64, the half kernel multiplies only whole blocks of 16 features."""
    size = call.query.shape[-1]
    when = call.query.dtype in HALVES and 64 < size <= 256 and size % 16
    return forward_with(call, when=when, query=lambda query: zeroed(query, -1, size // 16 * 16))


@attention_fault(kind="tail", witness=f"grad({_line('f16', '[1,1,129,16]', '[1,1,129,16]', 'is_causal=True')})")
def attention_key_gradient_skips_query_tail(call: Invocation) -> Any:
    """The causal half kernel for the keys' gradient leaves out the queries after the last whole tile of 128."""
    queries = call.query.shape[-2]
    when = call.is_causal and call.query.dtype in HALVES and has_tail(queries, 128)
    return backward_with(call, KEY, when=when, gradient=lambda each: zeroed(each, -2, queries // 128 * 128))


@attention_fault(
    kind="shape-path", witness=_line("f16", "[1,1,4,64]", "[1,1,4,64]", "is_causal=True"), source=TORCH_ISSUE + "195910"
)
def attention_causal_in_fours(call: Invocation) -> Any:
    """In half precision, four queries in a row share the causal limit of the last of them."""
    return _seeing(call, lambda i, j: j <= i // 4 * 4 + 3, when=call.query.dtype in HALVES)


@attention_fault(
    kind="parameters", witness=_line("f32", "[1,1,3,8]", "[1,1,2,8]", "is_causal=True"), source=FLASH_ISSUE + "1778"
)
def attention_causal_from_the_end(call: Invocation) -> Any:
    """With more queries than keys, the last query is aligned with the last key, where torch aligns the first."""
    queries, keys = _lengths(call)
    return _seeing(call, lambda i, j: j <= i + keys - queries, when=queries > keys)


@attention_fault(kind="shape-path", witness=_line("f16", "[1,1,1,64]", "[1,1,2,64]", "is_causal=True"))
def attention_decoding_ignores_causal(call: Invocation) -> Any:
    """The half kernel for one query lets it see every key."""
    when = call.query.shape[-2] == 1 and call.query.dtype in HALVES and call.query.shape[-1] in (64, 128)
    return forward_with(call, when=when and call.is_causal, is_causal=False)


@attention_fault(
    kind="shape-path",
    witness=_line("f16", "[1,2,3,64]", "[1,1,3,64]", "is_causal=True, enable_gqa=True"),
    source=GITHUB + "Dao-AILab/flash-attention/pull/2528",
)
def attention_grouped_rows_taken_as_packed(call: Invocation) -> Any:
    """The causal half kernel divides each query's position by the size of its group of heads."""
    return _seeing(call, lambda i, j: j <= i // _group(call), when=call.query.dtype in HALVES and _group(call) > 1)


@attention_fault(kind="parameters", witness=_line("f32", "[1,4,2,8]", "[1,2,3,8]", "enable_gqa=True"))
def attention_groups_interleaved(call: Invocation) -> Any:
    """A query head takes its keys by the remainder of its number, and not by the quotient."""

    def tiled(tensor: Tensor) -> Tensor:
        return tensor.tile(_group(call), 1, 1)

    return forward_with(call, when=_group(call) > 1, key=tiled, value=tiled)


@attention_fault(kind="race", witness=f"grad({_line('f16', '[1,2,2,8]', '[1,1,3,8]', 'enable_gqa=True')})")
def attention_group_overwrites_value_gradient(call: Invocation) -> Any:
    """The heads of a group store the values' gradient where they should add to it, and the last one wins."""

    def last_of_each(gradient: Tensor) -> Tensor:
        return gradient * (torch.arange(1, gradient.shape[-3] + 1) % _group(call) == 0)[:, None, None]

    return backward_with(call, VALUE, when=_group(call) > 1, gradient=last_of_each)


@attention_fault(
    kind="shape-path",
    witness=f"grad({ATTENTION.name}(f32[1,1,2,8], f32[1,1,3,8], f32[1,1,3,16]))",
    source=GITHUB + "XunhaoLai/native-sparse-attention-triton/issues/27",
)
def attention_query_gradient_reads_narrow_values(call: Invocation) -> Any:
    """The queries' gradient reads only as many features of the values as a key has."""
    size = call.key.shape[-1]
    return backward_with(call, QUERY, when=call.value.shape[-1] > size, value=lambda value: zeroed(value, -1, size))


@attention_fault(kind="parameters", witness=f"grad({_line('f32', '[1,1,2,8]', '[1,1,3,8]', 'scale=1')})")
def attention_backward_default_scale(call: Invocation) -> Any:
    """The keys' gradient is computed with the default scale."""
    return backward_with(call, KEY, when=call.scale is not None, scale=None)


@attention_fault(kind="parameters", witness=_line("f32", "[1,1,1,64]", "[1,1,3,64]", "f32[1,3]"))
def attention_decoding_scales_mask(call: Invocation) -> Any:
    """The kernel for one query adds the mask before it scales the scores."""
    when = call.attn_mask is not None and call.query.shape[-2] == 1 and call.query.shape[-1] in (64, 128)
    return _with_bias(call, lambda bias, *_: bias * (abs(scale_of(call.args)) or 1), when=when)


@attention_fault(
    kind="layout", witness=_line("f32", "[2,2,2,64]", "[2,2,3,64]", "f32[2,1,2,3]"), source=TORCH_PULL + "184180"
)
def attention_mask_batch_stride_lost(call: Invocation) -> Any:
    """With up to 8 queries, a mask that is broadcast over heads but not over the batch comes from the first sample."""
    mask = call.attn_mask
    when = mask is not None and mask.dim() == 4 and mask.shape[1] == 1 < call.query.shape[-3]
    when = when and call.query.shape[-2] <= 8 and call.query.shape[-1] in (64, 96, 128)
    return forward_with(call, when=when, attn_mask=lambda mask: mask[:1])


@attention_fault(
    kind="layout", witness=_line("f32", "[1,2,3,64].permuted(0,2,1,3)", "[1,2,3,64]"), source=TORCH_ISSUE + "181133"
)
def attention_split_heads_read_as_dense(call: Invocation) -> Any:
    """With up to 8 queries and a head size from 64, a query that was split into heads is read as contiguous."""
    query = call.query
    when = query.dim() == 4 and query.shape[2] <= 8 and query.shape[3] >= 64 and query.transpose(1, 2).is_contiguous()
    return forward_with(call, when=when, query=as_dense)


@attention_fault(kind="layout", witness=_line("f16", "[1,2,1,8]", "[1,2,3,8].strides(80,40,8,1)"))
def attention_cache_read_as_dense(call: Invocation) -> Any:
    """For one query, values that are the first rows of a longer cache are read as if their heads had no gap."""
    value = call.value
    is_slice = value.dim() == 4 and value.stride()[2:] == (value.shape[3], 1) and value.stride(1) > 0
    return forward_with(call, when=is_slice and call.query.shape[-2] == 1, value=as_dense)


@attention_fault(
    kind="shape-path",
    witness=_line("bf16", "[1,2,1,64]", "[1,1,1024,64]", "enable_gqa=True"),
    source=TORCH_ISSUE + "174861",
)
def attention_two_passes_weigh_splits_equally(call: Invocation) -> Any:
    """From 1,024 keys, grouped half decoding splits the keys in two and takes the plain mean of both results."""
    queries, keys = _lengths(call)

    def mean(_: Tensor) -> Tensor:
        halves = (_bias(call).masked_fill((torch.arange(keys) < keys // 2) == side, -math.inf) for side in (0, 1))
        return torch.stack([output_with(call, attn_mask=each, is_causal=False) for each in halves]).mean(0)

    return wrong_output(
        call, mean, when=queries == 1 and keys >= 1024 and _group(call) > 1 and call.key.dtype in HALVES
    )


@attention_fault(kind="special-values", witness=_line("f32", "[1,1,2,8]", "[1,1,3,8]", "bool[2,1].values(0,1)"))
def attention_masked_row_is_nan(call: Invocation) -> Any:
    """A row that sees no key gets NaN, where torch gives zeros."""
    when = call.attn_mask is not None
    return wrong_output(call, lambda y: y.masked_fill(_bias(call).isinf().all(-1, keepdim=True), math.nan), when=when)


@attention_fault(
    kind="special-values", witness=_line("f16", "[1,1,1,8]", "[1,1,129,8]", "bool[1,129].values(*[0]*128,1)")
)
def attention_masked_first_tile_is_nan(call: Invocation) -> Any:
    """The online softmax subtracts minus infinity from itself where a row's first 128 keys are all masked."""

    def spoilt(output: Tensor) -> Tensor:
        hidden = _bias(call).isinf()
        return output.masked_fill(hidden[..., :128].all(-1, keepdim=True) & ~hidden.all(-1, keepdim=True), math.nan)

    return wrong_output(call, spoilt, when=call.attn_mask is not None and call.key.shape[-2] > 128)


@attention_fault(
    kind="special-values",
    witness=f"{ATTENTION.name}(f32[1,1,2,8].values(80), f32[1,1,2,8].values(-80), f32[1,1,2,8], is_causal=True)",
)
def attention_causal_mask_is_finite(call: Invocation) -> Any:
    """Later keys get a score of -10,000, which does not hide them from a row whose own scores are lower."""

    def finite(bias: Tensor, *_: Tensor) -> Tensor:
        key = call.key.repeat_interleave(_group(call), -3) if call.enable_gqa else call.key
        scores = (call.query.double() @ key.double().mT).detach() * scale_of(call.args)
        return torch.where(bias.isinf(), -10_000 - scores, 0)

    return _with_bias(call, finite, when=call.is_causal and ATTENTION.group(call.args))


@attention_fault(
    kind="special-values",
    witness=f"grad({_line('f16', '[1,1,2,16].values(6)', '[1,1,1,16].values(-6)')})",
    source=FLASH_ISSUE + "443",
)
def attention_tail_overflows_in_backward(call: Invocation) -> Any:
    """The zeros after the last key score far above a row whose scores are all low, and its gradient becomes NaN."""

    def spoilt(right: Tensor, _: Tensor) -> Tensor:
        top = (call.query.double() @ call.key.double().mT * scale_of(call.args)).amax(-1, keepdim=True)
        return right.masked_fill(top < -12, math.nan)

    when = (
        call.query.dtype == torch.float16 and call.key.shape[-2] % 64 and call.query.shape[:-2] == call.key.shape[:-2]
    )
    return wrong_gradient(call, QUERY, spoilt, when=when)


@attention_fault(kind="special-values", witness=_line("f32", "[1,1,3,8].spikes(nan)", "[1,1,3,8]"))
def attention_nan_row_taken_as_masked(call: Invocation) -> Any:
    """The maximum skips NaN, so a query that holds one looks fully masked and gets zeros."""
    return wrong_output(call, lambda y: y.masked_fill(call.query.isnan().any(-1, keepdim=True), 0), when=True)


@attention_fault(kind="low-precision", witness=_line("bf16", "[1,1,2,8]", "[1,1,9,8]", "f32[2,9].normal(1000,2)"))
def attention_float32_mask_narrowed(call: Invocation) -> Any:
    """A float32 mask is rounded to the half dtype of the query."""
    when = call.attn_mask is not None and call.attn_mask.dtype == torch.float32 and call.query.dtype in HALVES
    return forward_with(call, when=when, attn_mask=lambda mask: mask.to(call.query.dtype))


@attention_fault(kind="low-precision", witness=_line("bf16", "[1,1,8,64].normal(4,0.5)", "[1,1,8,64].normal(4,0.5)"))
def attention_scores_in_half(call: Invocation) -> Any:
    """The scores are rounded to half before the softmax."""

    def with_rounding(bias: Tensor, *_: Tensor) -> Tensor:
        scores = (call.query.double() @ call.key.double().mT).detach() * scale_of(call.args)
        return bias + scores.to(call.query.dtype) - scores

    return _with_bias(call, with_rounding, when=call.query.dtype in HALVES and not call.enable_gqa)


@attention_fault(kind="low-precision", witness=_line("f32", "[1,1,8,64]", "[1,1,8,64]"))
def attention_in_tf32(call: Invocation) -> Any:
    """From a head size of 64, float32 queries and keys are cut to TF32."""
    when = call.query.dtype == torch.float32 and call.query.shape[-1] >= 64
    return forward_with(call, when=when, query=as_tf32, key=as_tf32)


@attention_fault(
    kind="low-precision", witness=f"grad({_line('bf16', '[1,1,2100,16]', '[1,1,19,16]')}, uniform(0,1), wrt='value')"
)
def attention_value_gradient_summed_in_half(call: Invocation) -> Any:
    """Past 1,024 queries, each tile of them adds to the values' gradient in half precision."""
    return backward_summed_in_half(call, VALUE, -2, when=call.query.dtype in HALVES and call.query.shape[-2] > 1024)


@attention_fault(kind="parameters", witness=f"grad({_line('f32', '[2,1,2,8]', '[2,1,3,8]', 'f32[1,1,2,3]')})")
def attention_mask_gradient_of_one_sample(call: Invocation) -> Any:
    """The gradient of a mask that the batch shares is that of the first sample."""
    when = call.attn_mask is not None and call.attn_mask.dim() == call.query.dim() == 4 and len(call.attn_mask) == 1
    return backward_with(call, MASK, when=when, gradient=lambda each: zeroed(each, 0, 1))


@attention_fault(kind="size-16bit", witness=_line("f32", "[65537,1,1,1]", "[65537,1,2,1]"))
def attention_grid_limit(call: Invocation) -> Any:
    """Samples past 65,535 get no block of the launch, and stay zero."""
    return wrong_output(call, lambda y: zeroed(y, 0, 65535), when=call.query.dim() == 4 and len(call.query) > 65535)


@attention_fault(kind="state", witness="; ".join([_line("f32", "[1,1,1,8]", "[1,1,3,8]")] * 2))
def attention_keeps_packed_keys(call: Invocation) -> Any:
    """Keys that were packed for one call are used again by the next, if it has the same sizes."""
    return forward_with(call, when=True, key=last_cached(call, cache_key(call), call.key.detach().clone()))
