"""Faulty sums, means and running sums."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.reduction.faults.common import computed_by, in_rows, with_tail
from opconform.operators.reduction.views import dims_of, height, is_inner, length
from opconform.operators.tricks import (
    HALVES,
    TORCH_ISSUE,
    TORCH_PULL,
    as_dense,
    backward_with,
    dense_if,
    forward_with,
    is_transposed,
    wrapped,
    wrong_gradient,
    wrong_output,
    wrong_second_derivative,
    zeroed,
)
from opconform.operators.variants import fault


@fault("sum", kind="integer", witness="sum(i32[2].values(2147483647))", source=TORCH_PULL + "189464")
def sum_of_int32_wraps(call: Invocation) -> Any:
    """int32 is added up in int32, and only then promoted."""
    return wrong_output(call, lambda right: right.int(), when=call.input.dtype == torch.int32 and call.dtype is None)


@fault("sum", kind="integer", witness="sum(u8[2].values(200), dtype=u8)", source=TORCH_ISSUE + "179415")
def sum_saturates_bytes(call: Invocation) -> Any:
    """A sum in uint8 stops at 255, where torch's wraps round."""
    return computed_by(call, lambda rows: rows.to(torch.uint8).sum(1).clamp(max=255), when=call.dtype == torch.uint8)


@fault("sum", kind="tail", witness="sum(bf16[513,2].marks(9,1027,0,0), 0)")
def sum_of_columns_drops_the_last_split(call: Invocation) -> Any:
    """In bfloat16, an outer reduction leaves out what follows the last whole 512 rows."""
    return with_tail(call, 512, 0, when=call.input.dtype == torch.bfloat16 and not is_inner(call))


@fault("sum", kind="low-precision", witness="sum(f16[16,1025].marks(-3000,1025,1,5), 1)")
def sum_keeps_partial_sums_in_half(call: Invocation) -> Any:
    """The sums of blocks of 1,024 are stored in the input's half dtype before they are combined."""

    def in_two_passes(rows: Tensor) -> Tensor:
        return torch.stack([block.double().sum(1).to(rows.dtype) for block in rows.split(1024, 1)], 1).double().sum(1)

    return computed_by(call, in_two_passes, when=call.input.dtype in HALVES and not call.dtype and length(call) > 1024)


@fault("sum", "mean", kind="layout", witness="sum(f32[2,3,4,5].channels_last, (0,2,3))")
def sum_over_dims_apart_ignores_strides(call: Invocation) -> Any:
    """Dimensions that are not adjacent are merged as if the input were contiguous."""
    dims = dims_of(call)
    return forward_with(call, when=dims and dims[-1] - dims[0] >= len(dims), input=as_dense)


@fault("sum", "mean", kind="layout", witness="grad(sum(f32[2,3,4], 1), transposed)")
def sum_backward_ignores_strides(call: Invocation) -> Any:
    """A transposed incoming gradient is broadcast as if it were contiguous."""
    return backward_with(call, "input", when=True, gradient=dense_if(is_transposed))


@fault("mean", kind="low-precision", witness="mean(f16[3].values(40000))", source=TORCH_ISSUE + "44350")
def mean_rounds_the_sum_to_half(call: Invocation) -> Any:
    """In float16 the sum is rounded, and may overflow, before it is divided."""
    is_half = call.input.dtype == torch.float16 and call.dtype is None
    return computed_by(call, lambda rows: rows.double().sum(1).half() / rows.shape[1], when=is_half)


@fault("mean", kind="parameters", witness="grad(mean(f32[2,3,4], (1,2)))")
def mean_backward_counts_one_dim(call: Invocation) -> Any:
    """With a tuple of dimensions, the gradient is divided by the size of the last only."""
    is_tuple = isinstance(call.dim, tuple) and len(call.dim) > 1

    def scaled(right: Tensor, incoming: Tensor) -> Tensor:
        return right * (length(call) / call.input.shape[call.dim[-1]])

    return wrong_gradient(call, "input", scaled, when=is_tuple)


@fault("mean", kind="degenerate", witness="mean(f32[2,0], 1)")
def mean_of_nothing_is_zero(call: Invocation) -> Any:
    """The mean of an empty slice is 0, and not NaN."""
    return call.correct() if length(call) else call.correct().nan_to_num(0)


@fault("cumsum", kind="integer", witness="cumsum(bool[128].values(1), 0)", source=TORCH_ISSUE + "96614")
def cumsum_counts_bools_in_int8(call: Invocation) -> Any:
    """The running count of a bool tensor is kept in int8."""
    return wrong_output(call, lambda right: right.to(torch.int8), when=call.input.dtype == torch.bool)


@fault("cumsum", kind="tail", witness="cumsum(f32[2049], 0)")
def cumsum_carries_one_block_only(call: Invocation) -> Any:
    """Each block of 1,024 gets the sum of the block before it, and not of all the blocks before it."""

    def forgetful(rows: Tensor) -> Tensor:
        lost = rows[:, 1023::1024].repeat_interleave(1024, 1)[:, : rows.shape[1] - 2048]
        return torch.cat([rows[:, :2048], rows[:, 2048:] - lost], 1)

    return wrong_output(call, in_rows(call, forgetful), when=length(call) > 2048)


@fault("cumsum", kind="size-16bit", witness="cumsum(f32[2,65537], 0)")
def cumsum_column_index_wraps(call: Invocation) -> Any:
    """A scan along an outer dimension keeps its column's index in 16 bits."""
    return wrong_output(call, in_rows(call, wrapped(0, 2**16)), when=height(call) > 2**16 and not is_inner(call))


@fault("cumsum", kind="special-values", witness="cumsum(f32[3].values(1,inf,1), 0)")
def cumsum_subtracts_its_own_term(call: Invocation) -> Any:
    """The sum before an element is taken as the sum up to it less the element, which makes NaN of an infinity."""
    return wrong_output(
        call, lambda right: right.where(~call.input.isinf(), torch.nan), when=call.input.is_floating_point()
    )


@fault("cumsum", kind="tail", witness="grad(cumsum(f16[257,2], 0))")
def cumsum_backward_skips_the_tail(call: Invocation) -> Any:
    """For halves along an outer dimension, the backward scan starts at the end of the last whole block of 256."""
    cut = in_rows(call, lambda rows: zeroed(rows, 1, length(call) // 256 * 256))
    applies = call.input.dtype in HALVES and not is_inner(call) and length(call) > 256
    return backward_with(call, "input", when=applies, gradient=cut)


@fault("cumsum", kind="parameters", witness="grad(grad(cumsum(f32[2,3], -1)))")
def cumsum_second_derivative_runs_backwards(call: Invocation) -> Any:
    """With a negative dim, the second derivative takes its direction in reverse."""
    return wrong_second_derivative(call, "input", lambda direction: direction.flip(call.dim), when=call.dim < 0)
