"""Faults in `addmm`, `baddbmm` and `linear`."""

from __future__ import annotations

import math
from typing import Any

import torch

from opconform.operators.invocation import Invocation
from opconform.operators.linalg.faults.common import flushed, sizes
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    TORCH_PULL,
    as_dense,
    backward_summed_in_half,
    backward_with,
    forward_with,
    has_tail,
    is_transposed,
    last_cached,
    output_with,
    without_tail,
    wrapped,
    wrong_output,
)
from opconform.operators.variants import fault


@fault(
    "addmm",
    "baddbmm",
    kind="special-values",
    witness="baddbmm(f32[1].values(nan), f32[1,1,1], f32[1,1,1], beta=0)",
    source=TORCH_ISSUE + "187521",
)
def addend_is_multiplied_by_a_beta_of_zero(call: Invocation) -> Any:
    """With beta=0 the addend is still read, so that its NaN comes through."""
    return wrong_output(call, lambda y: y + call.input * 0, when=call.beta == 0)


@fault(
    "baddbmm",
    kind="special-values",
    witness="baddbmm(f32[1], f32[2,2,2], f32[2,2,2], beta=0, out=f32[2,2,2].values(nan))",
    source=TORCH_ISSUE + "96037",
)
def baddbmm_small_kernel_scales_what_out_held(call: Invocation) -> Any:
    """With beta=0, the kernel for small matrices multiplies the destination by zero instead of clearing it."""
    hit = call.beta == 0 and call.out is not None and math.prod(sizes(call.batch1, call.batch2)) < 400
    return wrong_output(call, lambda y: y if call.out is None else y + call.out * 0, when=hit)


@fault(
    "addmm",
    "baddbmm",
    kind="degenerate",
    witness="addmm(f32[2,2], f32[2,0], f32[0,2], beta=2)",
    source=GITHUB + "PaddlePaddle/Paddle/pull/79511",
)
def addend_is_not_scaled_without_terms(call: Invocation) -> Any:
    """With no terms the addend is copied, whatever beta is."""
    return call.correct(beta=1) if call.beta and not call.tensors[1].shape[-1] else call.correct()


@fault("baddbmm", kind="low-precision", witness="baddbmm(f16[1], f16[2,8,8], f16[2,8,8], beta=0, alpha=0.3)")
def baddbmm_alpha_is_rounded_to_half(call: Invocation) -> Any:
    """alpha is passed in the tensors' dtype."""
    dtype = call.input.dtype
    return forward_with(call, when=dtype in HALVES, alpha=lambda alpha: torch.tensor(alpha).to(dtype).item())


@fault(
    "baddbmm",
    kind="special-values",
    witness="baddbmm(f16[1], f16[1,1,2].values(200), f16[1,2,1].values(200), beta=0, alpha=0.125)",
)
def baddbmm_overflows_before_alpha(call: Invocation) -> Any:
    """The float16 product is stored before alpha scales it. Only its overflow is modelled."""
    hit = call.input.dtype == torch.float16 and call.beta == 0 and call.alpha
    return wrong_output(
        call, lambda y: y.where((raw := output_with(call, alpha=1).half()).isfinite(), raw * call.alpha), when=hit
    )


@fault("baddbmm", kind="shape-path", witness="baddbmm(f32[2,1,4], f32[2,3,2], f32[2,2,4])")
def baddbmm_one_row_addend_ignores_the_batch(call: Invocation) -> Any:
    """An addend of one row is taken for a bias, and every matrix gets the first."""
    return forward_with(call, when=call.input.dim() == 3 and call.input.shape[1] == 1, input=lambda c: c[:1])


@fault("addmm", kind="parameters", witness="addmm(f32[2], f32[2,2048], f32[2048,2])")
def addmm_split_k_adds_the_addend_twice(call: Invocation) -> Any:
    """Both halves of a split sum run the epilogue."""
    return forward_with(call, when=call.mat1.shape[1] >= 2048, beta=2 * call.beta)


@fault("addmm", kind="parameters", witness="addmm(f16[16], f16[16,16], f16[16,16], beta=0.5)")
def addmm_fused_bias_ignores_beta(call: Invocation) -> Any:
    """The half kernel with a fused bias is chosen without a look at beta."""
    hit = call.input.dtype in HALVES and call.input.dim() == 1 and min(sizes(call.mat1, call.mat2)) >= 16
    return forward_with(call, when=hit, beta=1)


@fault("addmm", kind="parameters", witness="grad(addmm(f32[4], f32[3,2], f32[2,4], beta=2))")
def addmm_summed_gradient_forgets_beta(call: Invocation) -> Any:
    """The gradient of an addend that is a vector is not scaled."""
    return backward_with(call, "input", when=call.input.dim() == 1, beta=1)


@fault("addmm", kind="layout", witness="addmm(f32[3,4].transposed, f32[3,2], f32[2,4])")
def addmm_transposed_addend_read_as_rows(call: Invocation) -> Any:
    """A dense addend is copied to the output as it lies in memory."""
    return forward_with(call, when=is_transposed(call.input), input=as_dense)


@fault("linear", kind="layout", witness="linear(f32[2,8], f32[6,8].strides(16,1))", source=TORCH_PULL + "162779")
def linear_weight_read_as_dense(call: Invocation) -> Any:
    """The fast path does not ask whether the weight is contiguous."""
    return forward_with(call, when=call.input.is_contiguous(), weight=as_dense)


@fault("linear", kind="size-16bit", witness="linear(f32[65537,1,2], f32[2,2], f32[2])", source=TORCH_ISSUE + "189495")
def linear_with_bias_wraps_the_batch(call: Invocation) -> Any:
    """With a bias, the innermost batch axis of a contiguous float32 input is indexed in 16 bits."""
    x = call.input
    hit = call.bias is not None and x.dtype == torch.float32 and x.dim() > 2 and x.is_contiguous()
    return forward_with(call, when=hit and x.shape[-3] > 2**16, input=wrapped(-3, 2**16))


@fault("linear", kind="shape-path", witness="linear(f32[2,1,2], f32[192,2], f32[192])", source=TORCH_ISSUE + "188438")
def linear_batch_of_single_rows_drops_the_bias(call: Invocation) -> Any:
    """A batch of single rows onto 128 or more columns gets no bias."""
    hit = call.input.dim() == 3 and call.input.shape[1] == 1 and call.weight.dim() == 2 and len(call.weight) >= 128
    return forward_with(call, when=hit, bias=None)


@fault("linear", kind="state", witness="linear(f16[2,2], f16[4099,2]); linear(f16[2,2], f16[4099,2])")
def linear_keeps_a_packed_weight(call: Invocation) -> Any:
    """A large weight is packed once, and found again by its address after its values have changed."""
    weight = call.weight.detach()
    packed = last_cached(call, (weight.data_ptr(), weight.shape, weight.dtype), weight.clone())
    return forward_with(call, when=weight.numel() > 4096, weight=packed)


@fault("linear", kind="low-precision", witness="linear(f16[2,8].uniform(-5e-05,5e-05), f16[2,8].uniform(-900,900))")
def linear_flushes_float16_subnormals(call: Invocation) -> Any:
    """The matrix unit reads float16 subnormals as zero."""
    return forward_with(call, when=call.input.dtype == torch.float16, input=flushed, weight=flushed)


@fault("linear", kind="tail", witness="grad(linear(f32[131,4], f32[2,4]))")
def linear_dw_loses_the_last_rows(call: Invocation) -> Any:
    """The weight's gradient is summed over whole blocks of 128 rows only."""
    hit = call.input.dim() == call.weight.dim() == 2 and has_tail(len(call.input), 128)
    return backward_with(call, "weight", when=hit, gradient=without_tail(0, 128))


@fault("linear", kind="low-precision", witness="grad(linear(f16[1031,4], f16[64,4], f16[64]))")
def linear_db_summed_in_half(call: Invocation) -> Any:
    """The partial sums of the bias's gradient are combined in half precision."""
    hit = call.input.dtype in HALVES and call.input.dim() > 1 and len(call.input) > 64
    return backward_summed_in_half(call, "bias", 0, when=hit)
