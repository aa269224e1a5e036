"""Faulty kernels that write or add at indices."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.indexing.subscripts import is_mask
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    TORCH_PULL,
    as_dense,
    backward_with,
    every,
    forward_with,
    has_tail,
    output_with,
    without_tail,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


@fault(
    "index_put",
    kind="race",
    witness="index_put(bf16[3,4], (i64[3].values(1),), bf16[3,4], accumulate=True)",
    source=GITHUB + "torch-spyre/torch-spyre/issues/4411",
)
def index_put_adds_one_of_the_repeats(call: Invocation) -> Any:
    """In bfloat16, accumulate adds only one of the values of a repeated index."""

    def added_once(right: Tensor) -> Tensor:
        return call.input + output_with(call, input=torch.zeros_like, accumulate=False)

    return wrong_output(call, added_once, when=call.accumulate and call.input.dtype == torch.bfloat16)


@fault(
    "index_put",
    kind="shape-path",
    witness="index_put(f32[5,4,3], (i64[2,2],), f32[3], accumulate=True)",
    source=TORCH_ISSUE + "144539",
)
def index_put_broadcasts_a_row_wrongly(call: Invocation) -> Any:
    """With accumulate, values that lack some of the input's trailing dimensions are stretched, and not repeated."""
    rest = call.input.shape[len(call.indices) :]
    is_short = call.accumulate and 0 < call.values.dim() < len(rest) and not any(map(is_mask, call.indices))
    return forward_with(call, when=is_short, values=lambda values: values.expand(rest).mT.reshape(rest))


@fault("index_put", kind="coordinates", witness="index_put(f32[4], (i32[1].values(-1),), f32[1])")
def index_put_clamps_negative_int32(call: Invocation) -> Any:
    """A negative int32 index is taken for 0."""
    is_narrow = all(each.dtype == torch.int32 for each in call.indices)
    return forward_with(call, when=is_narrow, indices=lambda indices: tuple(each.clamp(min=0) for each in indices))


@fault("scatter", kind="race", witness="scatter(f32[2], 0, i64[2].values(1), f32[2])")
def scatter_tears_repeated_writes(call: Invocation) -> Any:
    """Where float32 writes meet, the result has the upper half of one value and the lower half of another."""

    def torn(right: Tensor) -> Tensor:
        flipped = {name: lambda each: each.flip(call.dim) for name in ("index", "src")}
        first = output_with(call, **flipped).float().contiguous().view(torch.int32)
        return (right.view(torch.int32) & -0x10000 | first & 0xFFFF).view(torch.float32)

    is_plain = isinstance(call.src, Tensor) and call.src.shape == call.index.shape and call.reduce is None
    return wrong_output(call, torn, when=is_plain and call.input.dtype == torch.float32 and call.input.dim())


@fault("scatter", "scatter_add", kind="shape-path", witness="scatter_add(f32[3,2], 0, i64[2,2], f32[3,3])")
def scatter_reads_a_larger_source_densely(call: Invocation) -> Any:
    """A source that is larger than the index is read with the index's strides."""
    size, shape = call.index.numel(), call.index.shape
    return forward_with(call, when=isinstance(call.src, Tensor), src=lambda src: src.flatten()[:size].view(shape))


@fault("scatter", kind="parameters", witness="grad(scatter(f32[3], 0, i64[1], 2))")
def scatter_of_a_number_passes_the_gradient(call: Invocation) -> Any:
    """Where a number was written, the input still gets a gradient."""
    return wrong_gradient(call, "input", lambda right, incoming: incoming, when=not isinstance(call.src, Tensor))


@fault("scatter_add", kind="race", witness="repeat(scatter_add(f32[2], 0, i64[4].values(1), f32[4]), 16)")
def scatter_add_sometimes_loses_an_update(call: Invocation) -> Any:
    """Once in 12 calls, the first value is lost."""
    is_unlucky = call.src.dim() and every(call, 12)
    return forward_with(call, when=is_unlucky, src=lambda src: zeroed(src, call.dim, 0, 1))


@fault("scatter_add", kind="tail", witness="scatter_add(f16[7], 0, i64[1031], f16[1031].ints(1,2))")
def scatter_add_half_drops_the_last_block(call: Invocation) -> Any:
    """In halves, the indices after the last whole block of 1,024 are dropped."""
    is_ragged = call.src.dim() and call.src.dtype in HALVES and has_tail(call.src.shape[call.dim], 1024)
    return forward_with(call, when=is_ragged, src=without_tail(call.dim, 1024))


@fault("index_add", kind="integer", witness="index_add(i64[2], 0, i64[2], i64[2])", source=TORCH_PULL + "88542")
def index_add_integers_through_float32(call: Invocation) -> Any:
    """int64 values are added as float32."""
    return wrong_output(call, lambda right: right.float(), when=call.input.dtype == torch.int64)


@fault(
    "index_add",
    kind="degenerate",
    witness="index_add(i64[2,3], 0, i64[()], i64[1,3])",
    source=TORCH_ISSUE + "161446",
)
def index_add_skips_a_scalar_index(call: Invocation) -> Any:
    """For int64 values, a 0-d index is taken for an empty one."""
    return wrong_output(call, lambda right: call.input, when=call.input.dtype == torch.int64 and not call.index.dim())


@fault("index_add", kind="low-precision", witness="index_add(bf16[2,8], 0, i64[131], bf16[131,8].uniform(0,1))")
def index_add_by_half_atomics(call: Invocation) -> Any:
    """Halves are added by atomics, so the sum is rounded after each of the first 256 indices."""

    def one_by_one(right: Tensor) -> Tensor:
        total, steps = call.input, min(len(call.index), 256)
        for index, source in zip(call.index.tensor_split(steps), call.source.tensor_split(steps, call.dim)):
            total = output_with(call, input=total, index=index, source=source).to(right.dtype)
        return total

    return wrong_output(call, one_by_one, when=call.input.dtype in HALVES and call.index.numel() > 16)


@fault("index_add", kind="parameters", witness="grad(index_add(f32[3], 0, i64[2], f32[2], alpha=2))")
def index_add_gradient_ignores_alpha(call: Invocation) -> Any:
    """The source's gradient is not multiplied by alpha."""
    return backward_with(call, "source", when=call.alpha != 1, alpha=1)


@fault("index_add", kind="layout", witness="index_add(f32[3,4], 0, i64[2], f32[2,4].transposed)")
def index_add_source_read_as_dense(call: Invocation) -> Any:
    """The strides of the source are ignored."""
    return forward_with(call, when=True, source=as_dense)


@fault(
    "masked_fill",
    "scatter_add",
    kind="layout",
    witness="masked_fill_(f32[3,4].transposed, bool[3,4], 2)",
    source=TORCH_PULL + "176171",
)
def writes_in_place_to_a_dense_copy(call: Invocation) -> Any:
    """A destination that is not contiguous is copied, and the copy is never written back."""
    is_lost = call.out is not None and not call.out.is_contiguous()
    return wrong_output(call, lambda right: call.input, when=is_lost)
