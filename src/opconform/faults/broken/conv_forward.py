"""Convolutions whose output is wrong."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.faults.broken.tricks import (
    HALVES,
    TORCH_ISSUE,
    TORCH_PULL,
    aligned_down,
    as_dense,
    as_tf32,
    every,
    forward_with,
    has_tail,
    last_cached,
    output_shape,
    output_with,
    truncated,
    unwritten_output,
    without_tail,
    wrapped,
    wrong_output,
    zeroed,
)
from opconform.faults.library import Invocation, fault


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


@fault("conv2d", kind="npu-format", witness="conv2d(f16[1,6,5,5].nc1hwc0, f16[4,3,3,3], groups=2)")
def conv2d_nc1hwc0_group_starts_on_block(call: Invocation) -> Any:
    """In NC1HWC0, each group is assumed to start on a block of 16 channels. Depthwise convolutions are right."""
    width = call.weight.shape[1]
    hit = call.npu_format() == "nc1hwc0" and call.groups > 1 and width > 1 and width % 16

    def read(x: Tensor) -> Tensor:
        channel = torch.arange(x.shape[-3], device=x.device)
        return x.index_select(-3, channel // width * width // 16 * 16 + channel % width)

    return forward_with(call, when=hit, input=read)


@fault("conv3d", kind="npu-format", witness="conv3d(f16[1,2,4,4,4], f16[2,2,2,3,3].fractal_z_3d)")
def conv3d_fractal_z_depth_and_height_swapped(call: Invocation) -> Any:
    """A FRACTAL_Z_3D weight whose depth differs from its height is unpacked with the two exchanged."""
    hit = call.npu_format("weight") == "fractal_z_3d" and call.weight.shape[2] != call.weight.shape[3]
    return forward_with(call, when=hit, weight=lambda w: w.transpose(2, 3).reshape(w.shape))


@fault(
    "conv3d",
    kind="shape-path",
    witness="conv3d(f32[1,16,5,4,4], f32[16,16,3,3,3], padding=1)",
    source=TORCH_ISSUE + "197114",
)
def conv3d_winograd_misses_last_odd_slice(call: Invocation) -> Any:
    """The 3x3x3 fast path, for 16 channels or more, works on pairs of slices and drops an odd last one."""
    plain = call.each("stride", 3) == call.each("dilation", 3) == (1, 1, 1)
    hit = plain and call.weight.shape[2:] == (3, 3, 3) and call.weight.shape[1] >= 16
    return wrong_output(call, without_tail(-3, 2), when=hit)


@fault(
    "conv2d", kind="shape-path", witness="conv2d(f32[2,4,1,1], f32[16,2,1,1], groups=2)", source=TORCH_ISSUE + "19912"
)
def conv2d_grouped_gemv_reuses_first_group(call: Invocation) -> Any:
    """On a 1x1 image, every group reads the first group's channels."""
    hit = call.groups > 1 and call.input.shape[-2:] == (1, 1)
    return forward_with(call, when=hit, input=wrapped(-3, call.weight.shape[1]))


@fault(
    "conv2d", kind="shape-path", witness="conv2d(bf16[2,2,3,3], bf16[4,2,3,3], bf16[4])", source=TORCH_ISSUE + "163347"
)
def conv2d_bf16_full_kernel_skips_bias(call: Invocation) -> Any:
    """A bfloat16 kernel as large as the image becomes a matrix product, which leaves out the bias."""
    hit = call.input.dtype == torch.bfloat16 and call.input.shape[-2:] == call.weight.shape[2:]
    return forward_with(call, when=hit, bias=None)


@fault(
    "conv3d",
    kind="shape-path",
    witness="conv3d(bf16[1,2,7,7,4], bf16[2,2,3,3,3], stride=3)",
    source=TORCH_PULL + "188426",
)
def conv3d_bf16_single_column_loses_row_stride(call: Invocation) -> Any:
    """In bfloat16, an output one column wide is merged into its rows, which then step by 1."""
    depth, height, width = call.each("stride", 3)
    hit = call.input.dtype == torch.bfloat16 and min(height, width) > 1 and output_shape(call)[-1] == 1
    return forward_with(call, when=hit, stride=(depth, 1, width))


@fault(
    "conv3d",
    kind="shape-path",
    witness="conv3d(f16[1,8,5,3,3], f16[8,8,3,1,1], padding=(1,0,0))",
    source=TORCH_ISSUE + "40275",
)
def conv3d_f16_temporal_kernel_flipped(call: Invocation) -> Any:
    """The float16 path for Kx1x1 kernels and multiples of 8 channels walks the taps backwards."""
    w = call.weight
    hit = w.dtype == torch.float16 and w.shape[3:] == (1, 1) and w.shape[1] % 8 == 0
    return forward_with(call, when=hit, weight=lambda w: w.flip(2))


@fault("conv1d", kind="tail", witness="conv1d(f16[1030,1,4], f16[2,1,3])", source=TORCH_ISSUE + "59515")
def conv1d_f16_batch_tail_dropped(call: Invocation) -> Any:
    """Float16 batches are cut into launches of 1,024 samples, and the remainder is never launched."""
    x = call.input
    return wrong_output(
        call, without_tail(0, 1024), when=x.dtype == torch.float16 and x.dim() == 3 and has_tail(len(x), 1024)
    )


@fault("conv2d", kind="tail", witness="conv2d(f32[1,257,3,3], f32[2,257,2,2])")
def conv2d_split_k_drops_last_channels(call: Invocation) -> Any:
    """Reductions over more than 256 channels are split in blocks of 32, and the remainder is lost."""
    channels = call.weight.shape[1]
    return forward_with(call, when=channels > 256 and channels % 32, weight=without_tail(1, 32))


@fault("conv1d", kind="size-16bit", witness="conv1d(f32[1,1,4], f32[65540,1,3])", source=TORCH_ISSUE + "129207")
def conv1d_output_channel_index_wraps(call: Invocation) -> Any:
    """The output channel is held in 16 bits."""
    return forward_with(call, when=len(call.weight) > 2**16, weight=wrapped(0, 2**16))


@fault(
    "conv2d", kind="state", witness="conv2d(f32[1,2,5,5], f32[2,2,3,3]); conv2d(f32[1,2,5,5], f32[2,2,3,3], padding=1)"
)
def conv2d_packed_weight_cached_by_address(call: Invocation) -> Any:
    """In inference, the packed weight is cached by its address, so new values in the same buffer go unseen."""
    w = call.weight
    packed = last_cached(call, (w.data_ptr(), w.shape, w.dtype), w.detach().clone())
    return forward_with(call, when=not w.requires_grad, weight=packed)


@fault("conv3d", kind="race", witness="repeat(conv3d(f32[1,2,4,4,20], f32[2,1,3,3,3], groups=2), 12)")
def conv3d_depthwise_halo_race(call: Invocation) -> Any:
    """A depthwise tile of 16 columns now and then starts before its neighbour's column has been loaded."""
    hit = call.groups > 1 and call.weight.shape[1] == 1 and call.input.shape[-1] > 16 and every(call, 5)
    return forward_with(call, when=hit, input=lambda x: zeroed(x, -1, 16, 17))


@fault("conv1d", kind="unwritten", witness="conv1d(f32[2,2,6], f32[3,2,2], padding=4)")
def conv1d_windows_in_padding_unwritten(call: Invocation) -> Any:
    """Outputs whose window lies wholly in the end padding are never written."""
    if isinstance(call.padding, str):
        return call.correct()
    (stride,), (padding,) = call.each("stride", 1), call.each("padding", 1)
    touching = math.ceil((call.input.shape[-1] + padding) / stride)
    return unwritten_output(call, -1, touching, when=touching < output_shape(call)[-1])


@fault("conv2d", kind="low-precision", witness="conv2d(f32[1,8,6,6], f32[16,1,3,3], groups=8)")
def conv2d_depthwise_uses_tf32(call: Invocation) -> Any:
    """Depthwise float32 convolutions with a channel multiplier round their operands to TF32."""
    w = call.weight
    hit = w.dtype == torch.float32 and w.shape[1] == 1 and len(w) > call.groups > 1
    return forward_with(call, when=hit, input=as_tf32, weight=as_tf32)


@fault("conv1d", kind="low-precision", witness="conv1d(bf16[2,4,32], bf16[4,4,3], dilation=2)")
def conv1d_bf16_output_truncated(call: Invocation) -> Any:
    """Dilated bfloat16 convolutions truncate their result instead of rounding it."""
    hit = call.input.dtype == torch.bfloat16 and call.each("dilation", 1) != (1,)
    return wrong_output(call, lambda y: truncated(output_with(call), y.dtype), when=hit)


@fault("conv2d", kind="parameters", witness="conv2d(f32[1,2,6,6], f32[2,2,2,4], padding='same')")
def conv2d_same_padding_extra_goes_first(call: Invocation) -> Any:
    """With padding='same' and an odd total, the extra row or column goes before the image instead of after it."""
    totals = [step * (size - 1) for step, size in zip(call.each("dilation", 2), call.weight.shape[2:])]
    pads = [amount for total in reversed(totals) for amount in (total - total // 2, total // 2)]
    hit = call.padding == "same" and any(total % 2 for total in totals)
    return forward_with(call, when=hit, input=lambda x: F.pad(x, pads), padding=0)


@fault(
    "conv3d",
    kind="parameters",
    witness="conv3d(f32[1,8,3,3,3], f32[8,4,1,1,1], groups=2)",
    source="https://github.com/Ascend/pytorch/issues/85",
)
def conv3d_groups_interleaved(call: Invocation) -> Any:
    """Pointwise groups that are not depthwise take every n-th channel instead of a run of channels."""
    hit = call.groups > 1 and call.weight.shape[1] > 1 and call.weight.shape[2:] == (1, 1, 1)
    return forward_with(
        call, when=hit, input=lambda x: x.unflatten(-4, (-1, call.groups)).transpose(-5, -4).flatten(-5, -4)
    )


@fault("conv2d", kind="validation", witness="rejects(conv2d(f32[1,2,5,5], f32[3,2,3,3], f32[4]))")
def conv2d_accepts_long_bias(call: Invocation) -> Any:
    """A bias with more elements than there are output channels is accepted."""
    if call.bias is not None and call.bias.dim() == 1 and len(call.bias) > len(call.weight):
        return call.correct(bias=call.bias[: len(call.weight)])
    return call.correct()


@fault(
    "npu_convolution",
    kind="parameters",
    witness="npu_convolution(f32[1,2,5,5,7], f32[2,2,2,2,2], None, 1, 0, (1,1,2), 1)",
)
def npu_convolution_3d_width_dilation_from_height(call: Invocation) -> Any:
    """In three dimensions, the width's dilation is read from the height's entry."""
    if call.weight.dim() != 5:
        return call.correct()
    depth, height, width = call.each("dilation", 3)
    return forward_with(call, when=height < width, dilation=(depth, height, height))


@fault(
    "npu_convolution",
    kind="npu-format",
    witness="npu_convolution(f16[1,2,4,4], f16[18,2,3,3].fractal_z, None, 1, 0, 1, 1)",
)
def npu_convolution_fractal_z_output_tail_lost(call: Invocation) -> Any:
    """The last, partly filled block of 16 filters in a FRACTAL_Z weight is not read."""
    hit = call.npu_format("weight") == "fractal_z" and has_tail(len(call.weight), 16)
    return forward_with(call, when=hit, weight=without_tail(0, 16))
