"""Convolutions whose output is wrong for some layout or NPU format."""

from __future__ import annotations

from typing import Any

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    aligned_down,
    as_dense,
    extent,
    forward_with,
    has_tail,
    is_expanded,
    without_tail,
    wrong_output,
)
from opconform.operators.variants import fault


@fault(
    "conv2d", kind="layout", witness="conv2d(f32[2,3,4,5].channel_slice, f32[2,3,1,1])", source=TORCH_ISSUE + "180984"
)
def conv2d_channel_slice_read_as_packed(call: Invocation) -> Any:
    """A pointwise convolution takes a channel slice of a channels-last tensor for a packed one."""
    x = call.input
    hit = x.dim() == 4 and x.stride(1) == 1 and x.stride(3) > x.shape[1] > 1 and call.weight.shape[2:] == (1, 1)
    return forward_with(call, when=hit, input=lambda x: as_dense(x.movedim(1, -1)).movedim(-1, 1))


@fault(
    "conv2d", kind="layout", witness="conv2d(f32[1,1,6,6], f32[4,1,3,3].channels_last)", source=TORCH_ISSUE + "82060"
)
def conv2d_one_channel_output_in_weight_layout(call: Invocation) -> Any:
    """With one input channel, a channels-last weight makes the kernel write channels-last into a contiguous output."""
    x, w = call.input, call.weight
    hit = x.dim() == 4 and x.shape[1] == 1 and x.is_contiguous() and w.stride(1) == 1 and w.shape[2:] != (1, 1)
    return wrong_output(call, lambda y: y.movedim(1, -1).reshape(y.shape), when=hit)


@fault("conv1d", kind="layout", witness="conv1d(f32[2,3,8], f32[4,3,3], f32[4].strided)")
def conv1d_bias_stride_ignored(call: Invocation) -> Any:
    """The bias is read as if it were contiguous."""
    return forward_with(call, when=call.bias is not None and not call.bias.is_contiguous(), bias=as_dense)


@fault("conv3d", kind="layout", witness="conv3d(f16[1,2,4,4,4], f16[2,2,2,2,2].offset)")
def conv3d_half_weight_assumed_aligned(call: Invocation) -> Any:
    """Vector loads of a 16-bit weight start at the 16-byte boundary before it."""
    hit = call.weight.dtype in HALVES and call.weight.storage_offset() % 8
    return forward_with(call, when=hit, weight=aligned_down)


@fault("conv3d", kind="npu-format", witness="conv3d(f16[1,2,4,4,4], f16[2,2,2,3,3].fractal_z_3d)")
def conv3d_fractal_z_depth_and_height_swapped(call: Invocation) -> Any:
    """A FRACTAL_Z_3D weight whose depth differs from its height is unpacked with the two exchanged."""
    hit = call.npu_format("weight") == "fractal_z_3d" and call.weight.shape[2] != call.weight.shape[3]
    return forward_with(call, when=hit, weight=lambda w: w.transpose(2, 3).reshape(w.shape))


@fault(
    "npu_convolution",
    kind="npu-format",
    witness="npu_convolution(f16[1,2,4,4], f16[18,2,3,3].fractal_z, None, 1, 0, 1, 1)",
)
def npu_convolution_fractal_z_output_tail_lost(call: Invocation) -> Any:
    """The last, partly filled block of 16 filters in a FRACTAL_Z weight is not read."""
    hit = call.npu_format("weight") == "fractal_z" and has_tail(len(call.weight), 16)
    return forward_with(call, when=hit, weight=without_tail(0, 16))


@fault(
    "conv3d",
    kind="layout",
    witness="conv3d(f32[1,2,3,3,3].strided, f32[2,2,2,2,2])",
    source=GITHUB + "ggml-org/llama.cpp/pull/15956",
)
def conv3d_input_view_unfolded_as_dense(call: Invocation) -> Any:
    """An input that is a view with gaps is unfolded as if it were compact."""
    return forward_with(call, when=extent(call.input) > call.input.numel(), input=as_dense)


@fault(
    "conv2d",
    kind="layout",
    witness="conv2d(f32[1,2,3,3], f32[2,2,2,2].transposed)",
    source=GITHUB + "huggingface/candle/pull/3894",
)
def conv2d_compacted_weight_discarded(call: Invocation) -> Any:
    """A weight that is not contiguous is copied, and then the original's storage is multiplied."""
    return forward_with(call, when=not call.weight.is_contiguous(), weight=as_dense)


@fault(
    "conv1d",
    kind="layout",
    witness="conv1d(f64[1,1,3], f64[1,1,2].broadcast)",
    source=TORCH_ISSUE + "4500",
)
def conv1d_expanded_weight_read_as_dense(call: Invocation) -> Any:
    """A weight with a stride of zero is read as if it were compact."""
    return forward_with(call, when=any(is_expanded(call.weight, axis) for axis in range(3)), weight=as_dense)
