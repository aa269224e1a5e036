"""Faulty grouped and depthwise convolutions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.conv.faults.common import bias_alone, is_unit
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    as_tf32,
    backward_with,
    dense_if,
    every,
    extent,
    forward_with,
    gradient_with,
    wrapped,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


def _is_plain_depthwise(call: Invocation) -> bool:
    """Two-dimensional, float32, undilated, and with one input channel in each of several groups."""
    depthwise = call.groups > 1 and call.weight.shape[1:2] == (1,)
    return depthwise and call.input.dtype == torch.float32 and call.each("dilation", 2) == (1, 1)


def _is_depthwise(call: Invocation) -> bool:
    return bool(call.groups > 1 and call.weight.shape[1] == 1)


@fault("conv2d", kind="npu-format", witness="conv2d(f16[1,6,5,5].nc1hwc0, f16[4,3,3,3], groups=2)")
def conv2d_nc1hwc0_group_starts_on_block(call: Invocation) -> Any:
    """In NC1HWC0, each group is assumed to start on a block of 16 channels. Depthwise convolutions are right."""
    width = call.weight.shape[1]
    hit = call.npu_format() == "nc1hwc0" and call.groups > 1 and width > 1 and width % 16

    def read(x: Tensor) -> Tensor:
        channel = torch.arange(x.shape[-3], device=x.device)
        return x.index_select(-3, channel // width * width // 16 * 16 + channel % width)

    return forward_with(call, when=hit, input=read)


@fault(
    "conv2d", kind="shape-path", witness="conv2d(f32[2,4,1,1], f32[16,2,1,1], groups=2)", source=TORCH_ISSUE + "19912"
)
def conv2d_grouped_gemv_reuses_first_group(call: Invocation) -> Any:
    """On a 1x1 image, every group reads the first group's channels."""
    hit = call.groups > 1 and call.input.shape[-2:] == (1, 1)
    return forward_with(call, when=hit, input=wrapped(-3, call.weight.shape[1]))


@fault("conv3d", kind="race", witness="repeat(conv3d(f32[1,2,4,4,20], f32[2,1,3,3,3], groups=2), 12)")
def conv3d_depthwise_halo_race(call: Invocation) -> Any:
    """A depthwise tile of 16 columns now and then starts before its neighbour's column has been loaded."""
    hit = call.groups > 1 and call.weight.shape[1] == 1 and call.input.shape[-1] > 16 and every(call, 5)
    return forward_with(call, when=hit, input=lambda x: zeroed(x, -1, 16, 17))


@fault("conv2d", kind="low-precision", witness="conv2d(f32[1,8,6,6], f32[16,1,3,3], groups=8)")
def conv2d_depthwise_uses_tf32(call: Invocation) -> Any:
    """Depthwise float32 convolutions with a channel multiplier round their operands to TF32."""
    w = call.weight
    hit = w.dtype == torch.float32 and w.shape[1] == 1 and len(w) > call.groups > 1
    return forward_with(call, when=hit, input=as_tf32, weight=as_tf32)


@fault(
    "conv3d",
    kind="parameters",
    witness="conv3d(f32[1,8,3,3,3], f32[8,4,1,1,1], groups=2)",
    source=GITHUB + "Ascend/pytorch/issues/85",
)
def conv3d_groups_interleaved(call: Invocation) -> Any:
    """Pointwise groups that are not depthwise take every n-th channel instead of a run of channels."""
    hit = call.groups > 1 and call.weight.shape[1] > 1 and call.weight.shape[2:] == (1, 1, 1)
    return forward_with(
        call, when=hit, input=lambda x: x.unflatten(-4, (-1, call.groups)).transpose(-5, -4).flatten(-5, -4)
    )


@fault(
    "conv2d",
    kind="shape-path",
    witness="grad(conv2d(f32[1,24,6,6], f32[24,1,3,3], stride=2, padding=1, groups=24))",
    source=TORCH_ISSUE + "50042",
)
def conv2d_depthwise_dw_assumes_bottom_padding(call: Invocation) -> Any:
    """The strided 3x3 depthwise kernel for whole vectors of 8 groups takes the last of an even height for padding."""

    def without_last_row(right: Tensor, incoming: Tensor) -> Tensor:
        right[:, :, -1] = gradient_with(call, "weight", zeroed(incoming, -2, -1))[:, :, -1]
        return right

    vectorized = _is_plain_depthwise(call) and call.groups % 8 == 0 and call.weight.shape == (call.groups, 1, 3, 3)
    halving = call.each("stride", 2) == (2, 2) and call.each("padding", 2) == (1, 1)
    hit = vectorized and halving and call.input.shape[-2] % 2 == 0
    return wrong_gradient(call, "weight", without_last_row, when=hit)


@fault(
    "conv2d",
    kind="parameters",
    witness="grad(conv2d(f32[1,4,5,5], f32[4,2,3,3], stride=2, groups=2))",
    source=GITHUB + "ml-explore/mlx/pull/3800",
)
def conv2d_grouped_strided_dx_ignores_groups(call: Invocation) -> Any:
    """The input's gradient of a grouped, strided convolution goes to a dense kernel that reads the first group."""

    def first_group(incoming: Tensor) -> Tensor:
        return torch.cat([incoming.chunk(call.groups, -3)[0]] * call.groups, -3)

    hit = call.groups > 1 and max(call.each("stride", 2)) > 1
    return backward_with(call, "input", when=hit, gradient=first_group)


@fault(
    "conv2d",
    kind="parameters",
    witness="conv2d(f32[1,2,6,6], f32[2,1,2,2], stride=(1,2), groups=2)",
    source=GITHUB + "Samsung/ONE/pull/13689",
)
def conv2d_depthwise_has_one_stride(call: Invocation) -> Any:
    """The undilated float32 depthwise kernel uses the height's stride for the width too."""
    down, across = call.each("stride", 2)
    return forward_with(call, when=_is_plain_depthwise(call) and down != across, stride=down)


@fault(
    "conv2d",
    kind="parameters",
    witness="conv2d(f32[1,4,5,5], f32[4,1,3,3], f32[4], padding=2, dilation=2, groups=4)",
    source=GITHUB + "Tencent/ncnn/issues/315",
)
def conv2d_dilated_depthwise_leaves_bias(call: Invocation) -> Any:
    """A dilated 3x3 depthwise convolution leaves its output as it was initialised."""
    hit = _is_depthwise(call) and call.weight.shape == (call.groups, 1, 3, 3) and not is_unit(call, "dilation")
    return wrong_output(call, lambda y: bias_alone(call, y), when=hit)


@fault(
    "conv2d",
    kind="parameters",
    witness="conv2d(f32[1,4,4,4], f32[8,1,2,2], groups=4)",
    source=GITHUB + "alibaba/MNN/issues/532",
)
def conv2d_depthwise_multiplier_taken_for_one(call: Invocation) -> Any:
    """The depthwise kernel computes only as many output channels as there are input channels."""
    hit = _is_depthwise(call) and len(call.weight) > call.groups
    return wrong_output(call, lambda y: zeroed(y, -3, call.groups), when=hit)


@fault(
    "conv1d",
    kind="layout",
    witness="grad(conv1d(f32[2,4,6], f32[4,1,3], padding=2, groups=4), channel_slice)",
    source=GITHUB + "fla-org/flash-linear-attention/pull/871",
)
def conv1d_depthwise_dx_sliced_gradient_read_as_dense(call: Invocation) -> Any:
    """The plain depthwise backward kernel ignores the gaps in an incoming gradient that is a slice."""
    hit = _is_depthwise(call) and len(call.weight) == call.groups and is_unit(call, "stride", "dilation")
    return backward_with(call, "input", when=hit, gradient=dense_if(lambda dy: extent(dy) > dy.numel()))


@fault(
    "conv?d",
    kind="parameters",
    witness="grad(conv3d(f32[1,4,3,3,3], f32[2,2,2,2,2], groups=2))",
    source=TORCH_ISSUE + "51430",
)
def conv_grouped_dw_reads_interleaved_channels(call: Invocation) -> Any:
    """The weight's gradient deals the input channels out to the groups in turn."""
    axis = 1 - call.weight.dim()

    def dealt(x: Tensor) -> Tensor:
        return x.movedim(axis, 0).unflatten(0, (-1, call.groups)).transpose(0, 1).flatten(0, 1).movedim(0, axis)

    return backward_with(call, "weight", when=call.groups > 1 and call.weight.shape[1] > 1, input=dealt)
