"""Faults in `mm`, `bmm` and `matmul`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.linalg.faults.common import has_leading_dimension, sizes, summed_in_half
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    aligned_down,
    as_dense,
    as_tf32,
    backward_summed_in_half,
    backward_with,
    forward_with,
    has_tail,
    is_transposed,
    output_with,
    truncated,
    unwritten_output,
    without_tail,
    wrapped,
    wrong_gradient,
    wrong_output,
    wrong_second_derivative,
    zeroed,
)
from opconform.operators.variants import fault


@fault("mm", kind="tail", witness="mm(f16[16,136], f16[136,16])", source=GITHUB + "tile-ai/tilelang-ascend/issues/1341")
def mm_half_unaligned_last_tile_of_terms(call: Invocation) -> Any:
    """With several tiles of 128 terms, the last one loses what follows its last multiple of 16."""
    rows, terms, columns = sizes(call.input, call.mat2)
    hit = call.input.dtype == torch.float16 and min(rows, columns) >= 16 and terms > 128 and terms % 16
    return forward_with(call, when=hit, input=without_tail(1, 16))


@fault("mm", kind="tail", witness="mm(f32[2,4099].ints(1,3), f32[4099,2].ints(1,3))")
def mm_split_k_drops_the_remainder(call: Invocation) -> Any:
    """A long sum into a small output is split eight ways, and the terms that are left over are lost."""
    rows, terms, columns = sizes(call.input, call.mat2)
    return forward_with(call, when=terms > 4096 and rows * columns <= 256, input=without_tail(1, 8))


@fault("mm", kind="tail", witness="mm(bf16[17,1024], bf16[1024,2])", source=GITHUB + "ROCm/aiter/pull/2567")
def mm_split_k_skips_the_last_rows(call: Invocation) -> Any:
    """The split kernel for halves stores whole groups of 16 rows only."""
    rows, terms, _ = sizes(call.input, call.mat2)
    hit = call.input.dtype in HALVES and terms >= 1024 and has_tail(rows, 16)
    return unwritten_output(call, 0, rows // 16 * 16, when=hit)


@fault(
    "mm",
    kind="low-precision",
    witness="mm(bf16[8,2048], bf16[2048,8])",
    source=GITHUB + "ROCm/composable_kernel/issues/2271",
)
def mm_split_k_adds_in_half(call: Invocation) -> Any:
    """The parts of a split sum are added atomically into the half output."""
    hit = call.input.dtype in HALVES and call.input.shape[1] >= 2048
    return wrong_output(call, lambda _: summed_in_half(call, "input", 4), when=hit)


@fault("mm", kind="state", witness="mm(f32[2,2048], f32[2048,2], out=f32[2,2])")
def mm_split_k_adds_to_what_out_held(call: Invocation) -> Any:
    """The split kernel adds into `out` without clearing it."""
    return wrong_output(call, lambda y: y + call.out, when=call.out is not None and call.input.shape[1] > 1024)


@fault("mm", kind="low-precision", witness="mm(f32[64,64], f32[64,64])")
def mm_whole_tiles_run_in_tf32(call: Invocation) -> Any:
    """Where all three sizes are multiples of 16, float32 goes to the matrix unit unasked."""
    hit = call.input.dtype == torch.float32 and not any(size % 16 for size in sizes(call.input, call.mat2))
    return forward_with(call, when=hit, input=as_tf32, mat2=as_tf32)


@fault("mm", kind="layout", witness="mm(f16[33,8], f16[8,4].strides(8,1))")
def mm_half_ignores_the_leading_dimension(call: Invocation) -> Any:
    """Above 32 rows, the kernel for halves takes the second factor's row length for its leading dimension."""
    hit = call.input.dtype in HALVES and len(call.input) > 32 and has_leading_dimension(call.mat2)
    return forward_with(call, when=hit, mat2=as_dense)


@fault(
    "mm",
    kind="shape-path",
    witness="mm(f16[1,32], f16[32,2])",
    source=GITHUB + "1bit-MONSTER/1bit-MONSTER/issues/1273",
)
def mm_gemv_reuses_the_first_tile(call: Invocation) -> Any:
    """The kernel for one half row loads 16 terms of it, and uses those for every tile."""
    return forward_with(call, when=call.input.dtype in HALVES and len(call.input) == 1, input=wrapped(1, 16))


@fault("mm", kind="special-values", witness="mm(f32[1,2].values(0,1), f32[2,2].values(inf,1,1,1))")
def mm_gemv_skips_zeros(call: Invocation) -> Any:
    """The kernel for one row skips a term whose first factor is zero, and so loses its NaN."""
    return forward_with(call, when=len(call.input) == 1, mat2=lambda b: b.masked_fill(call.input.T == 0, 0))


@fault("mm", kind="special-values", witness="mm(f32[3,5].spikes(nan), f32[5,2])")
def mm_masks_only_one_factors_tail(call: Invocation) -> Any:
    """Past the last term the second factor is zero, but the first runs on into its next row."""
    spare = -call.input.shape[1] % 4

    def with_neighbours(y: Tensor) -> Tensor:
        y[:-1] += (call.input[1:, :spare] * 0).sum(1, keepdim=True)
        return y

    return wrong_output(call, with_neighbours, when=spare and call.input.is_floating_point())


@fault("mm", kind="integer", witness="mm(i32[2,2].ints(20000000,30000000), i32[2,2].ints(1,3))")
def mm_integers_go_through_float32(call: Invocation) -> Any:
    """Integers are multiplied as float32."""
    return wrong_output(call, Tensor.float, when=call.input.dtype in (torch.int32, torch.int64))


@fault("bmm", kind="layout", witness="bmm(f32[2,3,4].permuted(1,0,2), f32[2,4,5])")
def bmm_assumes_matrices_follow_each_other(call: Invocation) -> Any:
    """A factor with dense rows is taken to have one matrix after another, though its batch may lie between the rows."""
    x = call.input
    return forward_with(call, when=x.stride(2) == 1 and 0 < x.stride(0) < x.stride(1), input=as_dense)


@fault("bmm", kind="size-16bit", witness="bmm(f32[65537,1,1], f32[65537,1,1])")
def bmm_batch_stops_at_the_grid_limit(call: Invocation) -> Any:
    """Only 65,535 matrices are launched."""
    return unwritten_output(call, 0, 65535, when=len(call.input) > 65535)


@fault("bmm", kind="low-precision", witness="bmm(bf16[2,8,8], bf16[2,8,8].transposed)")
def bmm_transposed_bfloat16_truncates(call: Invocation) -> Any:
    """The kernel for a transposed second factor rounds towards zero."""
    hit = call.input.dtype == torch.bfloat16 and is_transposed(call.mat2)
    return wrong_output(call, lambda y: truncated(output_with(call), y.dtype), when=hit)


@fault("bmm", kind="layout", witness="bmm(f16[2,8,8].offset, f16[2,8,8])")
def bmm_vector_loads_assume_alignment(call: Invocation) -> Any:
    """Rows of whole vectors of halves are loaded from the 16-byte boundary before their start."""
    return forward_with(call, when=call.input.dtype in HALVES and call.input.shape[2] % 8 == 0, input=aligned_down)


@fault("bmm", kind="degenerate", witness="bmm(f32[2,3,0], f32[2,0,4])")
def bmm_without_terms_writes_nothing(call: Invocation) -> Any:
    """With no terms the kernel returns early, and its output is not zeroed."""
    result = call.correct()
    return result if call.input.shape[2] else result + 1


@fault("matmul", kind="size-16bit", witness="matmul(f32[2,9,1], f32[1,32769])", source=TORCH_ISSUE + "111634")
def matmul_columns_wrap_at_15_bits(call: Invocation) -> Any:
    """Beside a batch, the columns of one matrix are indexed in 15 bits."""
    hit = call.input.dim() > 2 and call.other.dim() == 2 and call.other.shape[1] > 2**15
    return wrong_output(call, wrapped(-1, 2**15), when=hit)


@fault("matmul", kind="shape-path", witness="matmul(f32[2,3,2,2], f32[2,1,2,2])")
def matmul_inner_broadcast_repeats_the_batch(call: Invocation) -> Any:
    """A smaller batch is read modulo its size, which is right only if it lacks the outer axes."""
    x, y = call.input, call.other
    hit = x.dim() == y.dim() > 3 and y.shape[-3] == 1 < x.shape[-3] and x.shape[:-3] == y.shape[:-3]

    def repeated(other: Tensor) -> Tensor:
        return other.flatten(0, -3).repeat(x.shape[-3], 1, 1).view(*x.shape[:-2], *y.shape[-2:])

    return forward_with(call, when=hit, other=repeated)


@fault("matmul", kind="low-precision", witness="matmul(f16[4099].uniform(0,1), f16[4099].uniform(0,1))")
def matmul_dot_accumulates_in_half(call: Invocation) -> Any:
    """The product of two half vectors is summed in half."""
    hit = call.input.dtype in HALVES and call.input.dim() == call.other.dim() == 1
    return wrong_output(call, lambda _: summed_in_half(call, "input", 256), when=hit)


@fault("matmul", kind="layout", witness="matmul(f32[3,4], f32[4].strided)")
def matmul_gemv_ignores_the_vectors_stride(call: Invocation) -> Any:
    """A vector on the right is read as if it were dense."""
    return forward_with(call, when=call.other.dim() == 1, other=as_dense)


@fault("matmul", kind="shape-path", witness="grad(matmul(f32[2,3,4], f32[1,4,5]))")
def matmul_shared_gradient_from_one_matrix(call: Invocation) -> Any:
    """The gradient of a second factor with a batch of 1 is not summed over the batch."""
    hit = call.input.dim() == call.other.dim() > 2 and len(call.other) == 1
    return backward_with(call, "other", when=hit, gradient=lambda g: zeroed(g, 0, 1))


@fault(
    "matmul",
    kind="low-precision",
    witness="grad(matmul(bf16[131,3,6].uniform(0,1), bf16[6,4].uniform(0,1)), uniform(0,1))",
)
def matmul_shared_gradient_summed_in_half(call: Invocation) -> Any:
    """The gradient of a shared matrix is accumulated in half, from one stretch of the batch after another."""
    hit = call.input.dtype in HALVES and call.input.dim() > call.other.dim() == 2 and len(call.input) > 16
    return backward_summed_in_half(call, "other", 0, when=hit)


@fault("matmul", kind="tail", witness="grad(matmul(f16[65,8].transposed, f16[8,8]))")
def matmul_transposed_gradient_loses_last_rows(call: Invocation) -> Any:
    """The gradient of a transposed half factor is written in whole tiles of 64 rows only."""
    hit = call.input.dtype in HALVES and is_transposed(call.input) and has_tail(call.input.shape[-2], 64)
    return wrong_gradient(call, "input", lambda dx, _: without_tail(-2, 64)(dx), when=hit)


@fault("bmm", kind="layout", witness="grad(grad(bmm(f32[2,3,4].transposed, f32[2,4,5])))")
def bmm_second_derivative_assumes_rows(call: Invocation) -> Any:
    """For a transposed factor, the second derivative reads its direction in the order of the rows."""
    return wrong_second_derivative(
        call, "input", lambda direction: direction.mT.reshape(direction.shape), when=is_transposed(call.input)
    )
