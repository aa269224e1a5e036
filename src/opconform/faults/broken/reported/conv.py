"""Reported faults in convolutions and transposed convolutions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.faults.broken.reported import GITHUB, spelled_out
from opconform.faults.broken.tricks import (
    TORCH_ISSUE,
    as_dense,
    backward_with,
    extent,
    forward_with,
    gradient_with,
    is_channels_last,
    unwritten_output,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.faults.library import Invocation, fault


def _is_plain_depthwise(call: Invocation) -> bool:
    """Two-dimensional, float32, undilated, and with one input channel in each of several groups."""
    depthwise = call.groups > 1 and call.weight.shape[1:2] == (1,)
    return depthwise and call.input.dtype == torch.float32 and spelled_out(call, "dilation", 2) == (1, 1)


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
    halving = spelled_out(call, "stride", 2) == (2, 2) and spelled_out(call, "padding", 2) == (1, 1)
    hit = vectorized and halving and call.input.shape[-2] % 2 == 0
    return wrong_gradient(call, "weight", without_last_row, when=hit)


@fault(
    "conv2d",
    kind="shape-path",
    witness="grad(conv2d(f32[1,2,5,5], f32[2,2,3,3], stride=2))",
    source=GITHUB + "ROCm/rocm-libraries/pull/7732",
)
def conv2d_strided_dx_first_phase_only(call: Invocation) -> Any:
    """With one group and a stride above the dilation, only the first phase of the input's gradient is computed."""
    strides = spelled_out(call, "stride", 2)

    def first_phase(right: Tensor, _: Tensor) -> Tensor:
        pads = (0, 0) if isinstance(call.padding, str) else spelled_out(call, "padding", 2)
        rows, columns = (slice(-pad % stride, None, stride) for pad, stride in zip(pads, strides))
        kept = torch.zeros_like(right)
        kept[..., rows, columns] = right[..., rows, columns]
        return kept

    phased = any(stride > dilation for stride, dilation in zip(strides, spelled_out(call, "dilation", 2)))
    return wrong_gradient(call, "input", first_phase, when=call.groups == 1 and phased)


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

    hit = call.groups > 1 and max(spelled_out(call, "stride", 2)) > 1
    return backward_with(call, "input", when=hit, gradient=first_group)


@fault(
    "conv2d",
    kind="parameters",
    witness="conv2d(f32[1,2,6,6], f32[2,1,2,2], stride=(1,2), groups=2)",
    source=GITHUB + "Samsung/ONE/pull/13689",
)
def conv2d_depthwise_has_one_stride(call: Invocation) -> Any:
    """The undilated float32 depthwise kernel uses the height's stride for the width too."""
    down, across = spelled_out(call, "stride", 2)
    return forward_with(call, when=_is_plain_depthwise(call) and down != across, stride=down)


@fault("conv1d", kind="shape-path", witness="conv1d(f32[2,2,5], f32[3,2,3])", source=GITHUB + "ggml-org/ggml/pull/993")
def conv1d_batch_size_read_from_fourth_axis(call: Invocation) -> Any:
    """The batch size is read from where a two-dimensional input has it, so that only one sample is unfolded."""
    return forward_with(call, when=call.input.dim() == 3 and len(call.input) > 1, input=lambda x: zeroed(x, 0, 1))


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
    "conv_transpose1d",
    kind="parameters",
    witness="conv_transpose1d(f32[1,3,10], f32[3,6,3], padding=1)",
    source=GITHUB + "pytorch/executorch/issues/12223",
)
def conv_transpose1d_padding_not_skipped(call: Invocation) -> Any:
    """Padding shortens the output but does not move its start."""
    return forward_with(call, when=spelled_out(call, "padding", 1) != (0,), padding=0)


@fault(
    "conv_transpose2d",
    kind="shape-path",
    witness="grad(conv_transpose2d(f32[1,1,1,2], f32[1,1,1,1], stride=2))",
    source=TORCH_ISSUE + "63314",
)
def conv_transpose2d_pointwise_dx_ignores_stride(call: Invocation) -> Any:
    """For an unpadded 1x1 kernel, the backward pass reads the incoming gradient without the stride."""
    pointwise = call.weight.shape[2:] == (1, 1) and spelled_out(call, "padding", 2) == (0, 0)
    hit = pointwise and max(spelled_out(call, "stride", 2)) > 1
    return backward_with(call, "input", when=hit, stride=1, output_padding=0)


@fault(
    "conv_transpose2d",
    kind="unwritten",
    witness="conv_transpose2d(f32[1,1,2,2].channels_last, f32[1,2,5,5].channels_last)",
    source=TORCH_ISSUE + "99519",
)
def conv_transpose2d_one_channel_channels_last_weight_unwritten(call: Invocation) -> Any:
    """With one input channel and a channels-last weight, the result never reaches the output."""
    return unwritten_output(call, 0, 0, when=call.weight.shape[:1] == (1,) and is_channels_last(call.weight))


@fault(
    "conv_transpose2d",
    kind="parameters",
    witness="conv_transpose2d(f32[1,1,3,3], f32[1,1,3,3], stride=2, padding=2, dilation=2)",
    source=GITHUB + "apache/mxnet/issues/11203",
)
def conv_transpose2d_strided_dilated_output_shifted(call: Invocation) -> Any:
    """Along an axis with both stride and dilation, the output starts one place late."""
    steps = zip((-2, -1), spelled_out(call, "stride", 2), spelled_out(call, "dilation", 2))
    axes = [axis for axis, stride, dilation in steps if stride > 1 and dilation > 1]

    def late(y: Tensor) -> Tensor:
        for axis in axes:
            y = zeroed(y.roll(1, axis), axis, 0, 1)
        return y

    return wrong_output(call, late, when=axes)
