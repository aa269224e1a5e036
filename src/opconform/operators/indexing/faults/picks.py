"""Faulty kernels that read at indices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.indexing.subscripts import is_mask
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    HALVES,
    TORCH_ISSUE,
    aligned_down,
    as_dense,
    backward_summed_in_half,
    backward_with,
    forward_with,
    has_tail,
    last_cached,
    without_tail,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


@fault(
    "embedding",
    kind="parameters",
    witness="grad(embedding(i64[4].values(0,1), f32[3,2], padding_idx=0))",
    source=TORCH_ISSUE + "103023",
)
def embedding_padding_gets_a_gradient(call: Invocation) -> Any:
    """A padding_idx of 0 is taken for none, so that row gets a gradient."""
    return backward_with(call, "weight", when=call.padding_idx == 0, padding_idx=None)


@fault(
    "embedding",
    kind="shape-path",
    witness="grad(embedding(i64[3073], f32[3,2], padding_idx=1))",
    source=TORCH_ISSUE + "26302",
)
def embedding_sorted_path_ignores_padding(call: Invocation) -> Any:
    """Above 3,072 tokens the gradient is summed by a sort, which forgets padding_idx."""
    return backward_with(call, "weight", when=call.input.numel() > 3072, padding_idx=None)


@fault(
    "embedding",
    kind="parameters",
    witness="grad(embedding(i64[4].values(1), f16[3,2], scale_grad_by_freq=True))",
    source=TORCH_ISSUE + "190061",
)
def embedding_half_ignores_frequency(call: Invocation) -> Any:
    """The kernels for halves ignore scale_grad_by_freq."""
    return backward_with(call, "weight", when=call.weight.dtype in HALVES, scale_grad_by_freq=False)


@fault("embedding", kind="mutation", witness="embedding(i64[2], f32[3,8], max_norm=0.5)")
def embedding_renormalises_a_copy(call: Invocation) -> Any:
    """The output obeys max_norm, but the weight is left as it was."""
    result = call.correct()
    call.updates = {}
    return result


@fault("embedding", kind="low-precision", witness="grad(embedding(i64[1031], bf16[3,8]), uniform(0,1))")
def embedding_gradient_summed_in_half(call: Invocation) -> Any:
    """The partial sums of a row's gradient are combined in half precision."""
    is_long = call.weight.dtype in HALVES and call.input.dim() and len(call.input) > 64
    return backward_summed_in_half(call, "weight", 0, when=is_long and not call.scale_grad_by_freq)


@fault("embedding", kind="tail", witness="embedding(i64[2], f16[3,129])")
def embedding_half_rows_lose_their_tail(call: Invocation) -> Any:
    """In halves, features after the last whole vector of 128 stay zero."""
    is_ragged = call.weight.dtype in HALVES and has_tail(call.weight.shape[-1], 128)
    return wrong_output(call, without_tail(-1, 128), when=is_ragged)


@fault("gather", "index_select", kind="size-16bit", witness="index_select(f32[32769], 0, i32[1].values(32768))")
def narrow_indices_pass_through_int16(call: Invocation) -> Any:
    """int32 indices keep only 15 bits."""
    return forward_with(call, when=call.index.dtype == torch.int32, index=lambda index: index % 2**15)


@fault("gather", kind="shape-path", witness="gather(f32[3,4], 0, i64[2,3].values(2))")
def gather_takes_the_strides_of_its_index(call: Invocation) -> Any:
    """An input that is larger than the index is read as if it had the index's sizes."""

    def misread(input: Tensor) -> Tensor:
        sizes = list(call.index.shape)
        sizes[call.dim] = input.shape[call.dim]
        return input.flatten()[: torch.Size(sizes).numel()].view(sizes)

    return forward_with(call, when=call.input.dim() == call.index.dim() > 1, input=misread)


@fault("gather", kind="layout", witness="gather(f32[4,3], 0, i64[4,3].transposed)")
def gather_index_read_as_dense(call: Invocation) -> Any:
    """The strides of the index are ignored."""
    return forward_with(call, when=True, index=lambda index: as_dense(index).clamp(0, int(index.max())))


@fault("index_select", kind="layout", witness="index_select(f16[3,64].offset, 0, i64[2])")
def index_select_vector_loads_assume_alignment(call: Invocation) -> Any:
    """Half rows of whole vectors are loaded from the 16-byte boundary before the input's start."""
    x = call.input
    is_vectorised = x.dtype in HALVES and x.is_contiguous() and x.dim() > 1 and x.shape[-1] % 8 == 0
    return forward_with(call, when=is_vectorised, input=aligned_down)


@fault("index_select", kind="race", witness="grad(index_select(f32[2,3], 0, i64[2].values(1)))")
def index_select_gradient_is_stored(call: Invocation) -> Any:
    """The backward pass stores where it should add, so a repeated index keeps one gradient."""

    def stored(right: Tensor, incoming: Tensor) -> Tensor:
        return torch.zeros_like(right).index_copy(call.dim, call.index.long(), incoming)

    return wrong_gradient(call, "input", stored, when=True)


@fault("index_select", kind="state", witness="index_select(f32[9], 0, i64[5]); index_select(f32[9], 0, i64[5])")
def index_select_caches_its_offsets(call: Invocation) -> Any:
    """Offsets are cached by the address of the index, whose values may have changed."""
    key = call.index.data_ptr(), call.index.shape, call.input.shape, call.dim, call.index.stride()
    _, index = last_cached(call, key, (call.index, call.index.clone()))
    return forward_with(call, when=True, index=index)


@fault("index", kind="coordinates", witness="index(f32[3,5], (i64[2].values(1), i64[2].values(-1)))")
def index_wraps_by_the_first_size(call: Invocation) -> Any:
    """A negative index of any dimension counts from the end of the first one."""

    def wrapped(indices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        pairs = zip(indices, call.input.shape)
        return tuple(each.where(each >= 0, (each + len(call.input)) % size) for each, size in pairs)

    return forward_with(call, when=not any(map(is_mask, call.indices)), indices=wrapped)


@fault("index", kind="tail", witness="index(f32[2500], (bool[2500],))")
def index_counts_a_mask_in_one_block(call: Invocation) -> Any:
    """Only the first 1,024 elements that a mask picks are written."""
    return wrong_output(call, lambda right: zeroed(right, 0, 1024), when=is_mask(call.indices[0]))
