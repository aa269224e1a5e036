"""Faulty kernels that join, repeat, select and cast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    aligned_down,
    as_dense,
    backward_summed_in_half,
    dense_if,
    forward_with,
    has_tail,
    is_channels_last,
    is_transposed,
    output_with,
    truncated,
    without_tail,
    wrong_gradient,
    wrong_output,
)
from opconform.operators.variants import fault


@fault(
    "cat",
    kind="layout",
    witness="cat((f32[1,2,2,2].channels_last, f32[1,2,2,2]), 1)",
    source=TORCH_ISSUE + "89353",
)
def cat_misreads_channels_last(call: Invocation) -> Any:
    """Beside members of another layout, a channels-last one is read as contiguous."""
    is_mixed = not all(map(is_channels_last, call.tensors))
    return forward_with(call, when=is_mixed, tensors=lambda members: tuple(map(dense_if(is_channels_last), members)))


@fault("cat", kind="degenerate", witness="cat((f32[0], f32[1]))", source=TORCH_ISSUE + "90479")
def cat_stops_at_an_empty_member(call: Invocation) -> Any:
    """After an empty first member, nothing is copied."""
    right = call.correct()
    return right if call.tensors[0].numel() else right.double().mul(0).to(right.dtype)


@fault("cat", "stack", kind="shape-path", witness=f"stack(({'f32[2],' * 65}))")
def join_reuses_the_first_batch_of_members(call: Invocation) -> Any:
    """A launch takes 64 members, and a later launch reads the first one's addresses where their shapes agree."""

    def reread(members: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        firsts = (members[at % 64] for at in range(len(members)))
        return tuple(first if first.shape == each.shape else each for first, each in zip(firsts, members))

    return forward_with(call, when=len(call.tensors) > 64, tensors=reread)


@fault("cat", kind="low-precision", witness="cat((f16[2], f32[2]))")
def cat_casts_to_the_first_dtype(call: Invocation) -> Any:
    """Each member passes through the dtype of a half first member on its way to the promoted one."""
    first = call.tensors[0].dtype
    return wrong_output(call, lambda right: right.to(first), when=first in HALVES)


@fault("stack", kind="layout", witness="stack((f32[1], f32[1].offset), -1)", source=TORCH_ISSUE + "87856")
def stack_ignores_storage_offsets(call: Invocation) -> Any:
    """Along the last dimension, each member is read from the aligned address before its start."""
    is_last = call.dim in (-1, call.tensors[0].dim())
    return forward_with(call, when=is_last, tensors=lambda members: tuple(map(aligned_down, members)))


@fault("tile", kind="coordinates", witness="tile(f32[2], (2,2))")
def tile_with_more_dims_interleaves(call: Invocation) -> Any:
    """With more counts than dimensions, the last axis repeats each element instead of the whole row."""

    def interleaved(right: Tensor) -> Tensor:
        return right.unflatten(-1, (call.dims[-1], -1)).mT.flatten(-2)

    return wrong_output(call, interleaved, when=len(call.dims) > call.input.dim())


@fault("tile", kind="low-precision", witness="grad(tile(bf16[1,64], (257,1)), uniform(0,1))")
def tile_gradient_summed_in_half(call: Invocation) -> Any:
    """The gradients of many copies are added in half precision."""
    is_long = call.input.dtype in HALVES and len(call.dims) >= call.input.dim() and call.dims[:1] > (16,)
    return backward_summed_in_half(call, "input", 0, when=is_long)


@fault("tril", kind="special-values", witness="tril(f32[2,2].values(inf), -1)", source=TORCH_ISSUE + "149813")
def tril_subtracts_the_upper_part(call: Invocation) -> Any:
    """Below the main diagonal it subtracts the upper triangle, which turns infinities into NaN."""
    is_subtracted = call.diagonal < 0 and call.input.dtype == torch.float32
    return wrong_output(call, lambda right: call.input - call.input.triu(call.diagonal + 1), when=is_subtracted)


@fault("tril", "triu", kind="parameters", witness="triu(f32[2,2], 4294967296)")
def triangle_keeps_the_diagonal_in_32_bits(call: Invocation) -> Any:
    """The diagonal is cut to 32 bits."""
    return forward_with(call, when=True, diagonal=(call.diagonal + 2**31) % 2**32 - 2**31)


@fault("triu", kind="layout", witness="triu_(f32[3,3].transposed)")
def triu_in_place_follows_memory(call: Invocation) -> Any:
    """In place, a transposed matrix loses the triangle that is the lower one in memory."""
    is_swapped = call.out is not None and is_transposed(call.out)
    return wrong_output(call, lambda right: output_with(call, input=call.input.mT).mT, when=is_swapped)


@fault("where", kind="special-values", witness="grad(where(bool[16], f32[16], f32[16]), special())")
def where_gradient_multiplies_by_the_mask(call: Invocation) -> Any:
    """The input's gradient is a product with the mask, so a NaN that was not selected comes through."""

    def multiplied(right: Tensor, incoming: Tensor) -> Tensor:
        return (incoming.double() * call.condition.bool()).sum_to_size(right.shape)

    return wrong_gradient(call, "input", multiplied, when=True) if isinstance(call.input, Tensor) else call.correct()


@fault("where", kind="integer", witness="where(bool[4], i64[4], 3)")
def where_with_a_number_goes_through_float(call: Invocation) -> Any:
    """Beside a Python number, int64 values are selected as float32."""
    is_narrowed = not isinstance(call.other, Tensor) and getattr(call.input, "dtype", None) == torch.int64
    return wrong_output(call, lambda right: right.float(), when=is_narrowed)


@fault("masked_fill", kind="special-values", witness="masked_fill(f16[4], bool[4].values(1), -inf)")
def masked_fill_half_clamps_infinity(call: Invocation) -> Any:
    """In halves, minus infinity is filled in as the lowest finite number."""
    is_clamped = call.input.dtype in HALVES and not isinstance(call.value, Tensor) and call.value == -torch.inf
    return forward_with(call, when=is_clamped, value=lambda _: torch.finfo(call.input.dtype).min)


@fault("masked_fill", kind="layout", witness="masked_fill(f32[3,4], bool[3,4].expanded, 2)")
def masked_fill_mask_read_as_dense(call: Invocation) -> Any:
    """The strides of the mask are ignored."""
    return forward_with(call, when=True, mask=as_dense)


def _casts(call: Invocation, sources: tuple[torch.dtype, ...], *targets: torch.dtype) -> bool:
    return getattr(call.src, "dtype", None) in sources and call.input.dtype in targets


@fault("copy_", kind="low-precision", witness="copy_(bf16[8], f32[8])")
def cast_to_bfloat16_truncates(call: Invocation) -> Any:
    """float32 becomes bfloat16 by dropping its lower half."""
    is_cut = _casts(call, (torch.float32,), torch.bfloat16)
    return wrong_output(call, lambda right: truncated(output_with(call), right.dtype), when=is_cut)


@fault("copy_", kind="ties", witness="copy_(f16[1], f32[1].values(1.00048828125))")
def cast_to_half_rounds_ties_away(call: Invocation) -> Any:
    """A float32 value halfway between two of float16 is rounded away from zero, and not to the even one."""
    is_biased = _casts(call, (torch.float32,), torch.float16)
    return forward_with(call, when=is_biased, src=lambda src: src.nextafter(2 * src).where(_is_short(src), src))


def _is_short(values: Tensor) -> Tensor:
    """Whether each float32 has at most 12 significant bits."""
    return values.contiguous().view(-1).view(torch.int32).view(values.shape) & 0xFFF == 0


@fault(
    "copy_",
    kind="special-values",
    witness="copy_(bf16[4], bool[4].values(1))",
    source=GITHUB + "ml-explore/mlx/issues/3228",
)
def cast_of_true_stores_the_bit(call: Invocation) -> Any:
    """True becomes the bfloat16 whose bits are 1, which is a subnormal number."""
    is_raw = _casts(call, (torch.bool,), torch.bfloat16)
    return wrong_output(call, lambda right: right.to(torch.int16).view(torch.bfloat16), when=is_raw)


@fault("copy_", kind="integer", witness="copy_(bool[1], i32[1].values(256))")
def cast_to_bool_keeps_one_byte(call: Invocation) -> Any:
    """An integer is true only if its lowest byte is not zero."""
    return forward_with(call, when=_casts(call, (torch.int32, torch.int64), torch.bool), src=lambda src: src % 256)


@fault("copy_", kind="tail", witness="copy_(f16[64,65], f16[64,65].transposed)")
def transposing_copy_skips_the_last_tile(call: Invocation) -> Any:
    """A large transposed source of halves is copied in whole tiles of 32 columns only."""
    is_tiled = _casts(call, HALVES, *HALVES) and is_transposed(call.src) and min(call.src.shape[-2:]) >= 64
    return wrong_output(call, without_tail(-1, 32), when=is_tiled and has_tail(call.src.shape[-1], 32))
