"""Convolutions whose output is wrong for some size, dtype or argument."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.conv.faults.common import is_unit
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    TORCH_PULL,
    fit,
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
from opconform.operators.variants import fault


def _sides(call: Invocation) -> list[tuple[int, int]]:
    """The padding before and after each axis of a two-dimensional convolution."""
    if not isinstance(call.padding, str):
        return [(pad, pad) for pad in call.each("padding", 2)]
    spans = [(size - 1) * step for size, step in zip(call.weight.shape[2:], call.each("dilation", 2))]
    return [(span // 2, span - span // 2) if call.padding == "same" else (0, 0) for span in spans]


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


@fault("conv1d", kind="unwritten", witness="conv1d(f32[2,2,6], f32[3,2,2], padding=4)")
def conv1d_windows_in_padding_unwritten(call: Invocation) -> Any:
    """Outputs whose window lies wholly in the end padding are never written."""
    if isinstance(call.padding, str):
        return call.correct()
    (stride,), (padding,) = call.each("stride", 1), call.each("padding", 1)
    touching = math.ceil((call.input.shape[-1] + padding) / stride)
    return unwritten_output(call, -1, touching, when=touching < output_shape(call)[-1])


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


@fault("conv1d", kind="shape-path", witness="conv1d(f32[2,2,5], f32[3,2,3])", source=GITHUB + "ggml-org/ggml/pull/993")
def conv1d_batch_size_read_from_fourth_axis(call: Invocation) -> Any:
    """The batch size is read from where a two-dimensional input has it, so that only one sample is unfolded."""
    return forward_with(call, when=call.input.dim() == 3 and len(call.input) > 1, input=lambda x: zeroed(x, 0, 1))


@fault(
    "conv3d",
    kind="tail",
    witness="conv3d(f32[33,1,2,2,2], f32[2,1,2,2,2])",
    source=GITHUB + "NervanaSystems/neon/issues/361",
)
def conv3d_samples_after_last_32_lost(call: Invocation) -> Any:
    """In a batch of more than 32, the samples after the last whole 32 are lost."""
    return wrong_output(call, without_tail(0, 32), when=call.input.dim() == 5 and has_tail(len(call.input), 32))


@fault(
    "conv2d",
    kind="shape-path",
    witness="conv2d(f32[1,1,1,16], f32[1,1,1,8], padding=(0,7))",
    source=GITHUB + "modular/modular/issues/6712",
)
def conv2d_only_outer_width_tiles_see_padding(call: Invocation) -> Any:
    """Only the first and last tile of 6 columns check for padding, and the others read beyond the row."""
    rows, (left, right) = _sides(call)

    def unchecked(y: Tensor) -> Tensor:
        width = call.input.shape[-1]
        x = call.input[..., torch.arange(-left, width + right, device=y.device) % width]
        y[..., 6:-6] = output_with(call, input=F.pad(x, (0, 0, *rows)), padding=0)[..., 6:-6]
        return y

    return wrong_output(call, unchecked, when=left > 6 * call.each("stride", 2)[1])


@fault(
    "conv2d",
    kind="shape-path",
    witness="conv2d(f32[1,2,5,5], f32[2,2,3,3], padding=(1,0))",
    source=GITHUB + "tinygrad/tinygrad/pull/14294",
)
def conv2d_winograd_padding_axes_reversed(call: Invocation) -> Any:
    """The Winograd path for plain 3x3 kernels pads the height by the width's amount, and the other way round."""
    (top, _), (left, _) = _sides(call)
    most = max(top, left)

    def moved(y: Tensor) -> Tensor:
        return fit(output_with(call, padding=most)[..., most - left :, most - top :], y.shape)

    hit = call.weight.shape[2:] == (3, 3) and is_unit(call, "stride", "dilation") and top != left
    return wrong_output(call, moved, when=hit)
