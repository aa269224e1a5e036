"""Convolutions whose output is right and whose gradients are wrong."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    as_dense,
    backward_summed_in_half,
    backward_with,
    cache_key,
    dense_if,
    every,
    fit,
    has_tail,
    is_channels_last,
    is_expanded,
    is_transposed,
    last_cached,
    output_shape,
    read_as_channels_last,
    unwritten_gradient,
    without_tail,
    wrong_gradient,
    zeroed,
)
from opconform.operators.variants import fault


@fault(
    "conv2d",
    kind="layout",
    witness="grad(conv2d(f32[2,6,1,1], f32[4,6,3,3].channels_last, padding=1))",
    source=GITHUB + "intel/torch-xpu-ops/issues/4693",
)
def conv2d_dw_layout_guessed_from_1x1_input(call: Invocation) -> Any:
    """A 1x1 input counts as contiguous, so a channels-last weight's gradient is written in the wrong order."""
    hit = call.input.shape[-2:] == (1, 1) and is_channels_last(call.weight)
    return wrong_gradient(call, "weight", lambda dw, _: read_as_channels_last(dw), when=hit)


@fault("conv3d", kind="layout", witness="grad(conv3d(f32[2,2,3,3,3], f32[3,2,2,2,2], f32[3]), channels_last)")
def conv3d_db_gradient_assumed_contiguous(call: Invocation) -> Any:
    """The bias gradient sums a channels-last incoming gradient as if it were contiguous."""
    return backward_with(call, "bias", when=True, gradient=dense_if(is_channels_last))


@fault("conv1d", kind="layout", witness="grad(conv1d(f32[3,2,8].expanded, f32[2,2,3]))")
def conv1d_dw_expanded_input_read_as_dense(call: Invocation) -> Any:
    """The weight gradient ignores a batch stride of 0 in the saved input."""
    return backward_with(call, "weight", when=is_expanded(call.input), input=as_dense)


@fault("conv2d", kind="layout", witness="grad(conv2d(f32[1,2,7,7], f32[2,2,3,3].transposed, stride=2))")
def conv2d_dx_strided_transposed_weight(call: Invocation) -> Any:
    """The strided input-gradient kernel checks that the weight is dense, but not the order of its axes."""
    hit = is_transposed(call.weight) and max(call.each("stride", 2)) > 1
    return backward_with(call, "input", when=hit, weight=as_dense)


@fault(
    "conv2d",
    kind="shape-path",
    witness="grad(conv2d(f32[1,2,8,8], f32[2,2,2,2], dilation=(2,1)))",
    source=GITHUB + "ROCm/legacy-rocm-build/issues/4606",
)
def conv2d_dx_unequal_dilations_swapped(call: Invocation) -> Any:
    """The input gradient of a 2x2 kernel exchanges the two dilations."""
    dilation = call.each("dilation", 2)
    hit = call.weight.shape[2:] == (2, 2) and dilation[0] != dilation[1] and min(call.input.shape[-2:]) > max(dilation)
    return backward_with(call, "input", when=hit, dilation=dilation[::-1])


@fault("conv2d", kind="tail", witness="grad(conv2d(f32[1,1,63,66].ints(1,2), f32[1,1,1,1]), contiguous.ints(1,2))")
def conv2d_dw_position_tail_dropped(call: Invocation) -> Any:
    """Over more than 4,096 output positions, the weight gradient loses those after the last block of 64."""
    positions = math.prod(output_shape(call)[-2:])
    hit = positions > 4096 and positions % 64
    return backward_with(call, "weight", when=hit, gradient=lambda g: without_tail(-1, 64)(g.flatten(-2)).view(g.shape))


@fault("conv3d", kind="tail", witness="grad(conv3d(f32[1,2,3,3,3], f32[33,2,2,2,2]))")
def conv3d_dx_filter_tail_dropped(call: Invocation) -> Any:
    """The input gradient sums over filters in blocks of 32 and loses the remainder."""
    hit = call.groups == 1 and has_tail(len(call.weight), 32)
    return backward_with(call, "input", when=hit, weight=without_tail(0, 32))


@fault("conv1d", kind="size-16bit", witness="grad(conv1d(f32[1,1,40000], f32[1,1,3]))")
def conv1d_dw_position_in_int16(call: Invocation) -> Any:
    """The weight gradient counts positions in a signed 16-bit integer and skips those that turn negative."""
    return backward_with(call, "weight", when=output_shape(call)[-1] > 2**15, gradient=lambda g: zeroed(g, -1, 2**15))


@fault(
    "conv2d",
    kind="state",
    witness="grad(conv2d(f32[1,2,6,6], f32[2,2,3,3], stride=2, padding=1)); "
    "grad(conv2d(f32[1,2,6,6], f32[2,2,4,4], stride=2, padding=1))",
    source=TORCH_ISSUE + "112998",
)
def conv2d_dw_plan_ignores_kernel_size(call: Invocation) -> Any:
    """The weight gradient's plan is cached without the kernel size, so a larger kernel gets only the earlier taps."""
    planned = last_cached(call, (cache_key(call, "weight"), output_shape(call)), call.weight.shape)
    return wrong_gradient(call, "weight", lambda dw, _: fit(dw, planned), when=planned != call.weight.shape)


@fault("conv2d", kind="race", witness="repeat(grad(conv2d(f32[8,2,5,5], f32[2,2,3,3])), 12)")
def conv2d_dw_atomic_add_lost(call: Invocation) -> Any:
    """From 8 samples on, one sample's share of the weight gradient is now and then lost."""
    hit = call.input.dim() == 4 and len(call.input) >= 8 and call.weight.requires_grad and every(call, 4)
    return backward_with(call, "weight", when=hit, gradient=lambda g: zeroed(g, 0, -1))


@fault("conv3d", kind="unwritten", witness="grad(conv3d(f32[1,2,6,5,5], f32[2,2,3,3,3], stride=2))")
def conv3d_dx_unreached_slices_unwritten(call: Invocation) -> Any:
    """Slices after the last window get no zeros in the input gradient."""
    if isinstance(call.padding, str):
        return call.correct()
    stride, padding, dilation = (call.each(name, 3)[0] for name in ("stride", "padding", "dilation"))
    reached = (output_shape(call)[-3] - 1) * stride - padding + dilation * (call.weight.shape[2] - 1) + 1
    return unwritten_gradient(call, "input", -3, reached, when=0 < reached < call.input.shape[-3])


@fault(
    "conv2d",
    kind="low-precision",
    witness="grad(conv2d(f16[1,8,1,7].uniform(-4,4), f16[16,8,1,3].uniform(-4,4)))",
    source=GITHUB + "ROCm/rocm-libraries/issues/12322",
)
def conv2d_f16_dx_accumulates_in_half(call: Invocation) -> Any:
    """For kernels one row high, the float16 input gradient is summed over the filters in float16."""
    w = call.weight
    return backward_summed_in_half(call, "input", -3, when=w.dtype == torch.float16 and w.shape[2] == 1 < w.shape[3])


@fault("conv1d", kind="parameters", witness="grad(conv1d(f32[2,2,8], f32[3,2,3], f32[3]), wrt='bias')")
def conv1d_db_skipped_with_frozen_weight(call: Invocation) -> Any:
    """The bias gradient comes out of the weight-gradient kernel, so it is zero when the weight is frozen."""
    return wrong_gradient(call, "bias", lambda db, _: torch.zeros_like(db), when=not call.weight.requires_grad)


@fault(
    "npu_convolution",
    kind="npu-format",
    witness="grad(npu_convolution(f32[1,3,5,5].nhwc, f32[2,3,3,3], None, 1, 0, 1, 1))",
)
def npu_convolution_dw_nhwc_input_read_as_nchw(call: Invocation) -> Any:
    """The weight gradient takes a saved NHWC input for NCHW."""
    return backward_with(
        call, "weight", when=call.npu_format() == "nhwc", input=lambda x: x.movedim(1, -1).reshape(x.shape)
    )


@fault(
    "conv2d",
    kind="shape-path",
    witness="grad(conv2d(f32[1,2,5,5], f32[2,2,3,3], stride=2))",
    source=GITHUB + "ROCm/rocm-libraries/pull/7732",
)
def conv2d_strided_dx_first_phase_only(call: Invocation) -> Any:
    """With one group and a stride above the dilation, only the first phase of the input's gradient is computed."""
    strides = call.each("stride", 2)

    def first_phase(right: Tensor, _: Tensor) -> Tensor:
        pads = (0, 0) if isinstance(call.padding, str) else call.each("padding", 2)
        rows, columns = (slice(-pad % stride, None, stride) for pad, stride in zip(pads, strides))
        kept = torch.zeros_like(right)
        kept[..., rows, columns] = right[..., rows, columns]
        return kept

    phased = any(stride > dilation for stride, dilation in zip(strides, call.each("dilation", 2)))
    return wrong_gradient(call, "input", first_phase, when=call.groups == 1 and phased)
