"""Faults of convolutions and transposed convolutions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.faults.broken.reported import GITHUB, spelled_out
from opconform.faults.broken.tricks import (
    TORCH_ISSUE,
    as_dense,
    backward_with,
    dense_if,
    extent,
    fit,
    forward_with,
    has_tail,
    is_expanded,
    output_with,
    without_tail,
    wrong_output,
    zeroed,
)
from opconform.faults.library import Invocation, fault


def _is_depthwise(call: Invocation) -> bool:
    return bool(call.groups > 1 and call.weight.shape[1] == 1)


def _is_unit(call: Invocation, *names: str) -> bool:
    """Whether these per-axis arguments are 1 along every axis."""
    return all(set(spelled_out(call, name, call.weight.dim() - 2)) == {1} for name in names)


def _sides(call: Invocation) -> list[tuple[int, int]]:
    """The padding before and after each axis of a two-dimensional convolution."""
    if not isinstance(call.padding, str):
        return [(pad, pad) for pad in spelled_out(call, "padding", 2)]
    spans = [(size - 1) * step for size, step in zip(call.weight.shape[2:], spelled_out(call, "dilation", 2))]
    return [(span // 2, span - span // 2) if call.padding == "same" else (0, 0) for span in spans]


def _bias_alone(call: Invocation, y: Tensor) -> Tensor:
    blank = torch.zeros_like(y)
    return blank if call.bias is None else blank + call.bias.reshape(-1, *[1] * (call.weight.dim() - 2))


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
    kind="parameters",
    witness="conv2d(f32[1,4,5,5], f32[4,1,3,3], f32[4], padding=2, dilation=2, groups=4)",
    source=GITHUB + "Tencent/ncnn/issues/315",
)
def conv2d_dilated_depthwise_leaves_bias(call: Invocation) -> Any:
    """A dilated 3x3 depthwise convolution leaves its output as it was initialised."""
    hit = _is_depthwise(call) and call.weight.shape == (call.groups, 1, 3, 3) and not _is_unit(call, "dilation")
    return wrong_output(call, lambda y: _bias_alone(call, y), when=hit)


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
    witness="grad(conv1d(f32[2,4,6], f32[4,1,3], padding=2, groups=4), channel_slice)",
    source=GITHUB + "fla-org/flash-linear-attention/pull/871",
)
def conv1d_depthwise_dx_sliced_gradient_read_as_dense(call: Invocation) -> Any:
    """The plain depthwise backward kernel ignores the gaps in an incoming gradient that is a slice."""
    hit = _is_depthwise(call) and len(call.weight) == call.groups and _is_unit(call, "stride", "dilation")
    return backward_with(call, "input", when=hit, gradient=dense_if(lambda dy: extent(dy) > dy.numel()))


@fault(
    "conv1d",
    kind="layout",
    witness="conv1d(f64[1,1,3], f64[1,1,2].broadcast)",
    source=TORCH_ISSUE + "4500",
)
def conv1d_expanded_weight_read_as_dense(call: Invocation) -> Any:
    """A weight with a stride of zero is read as if it were compact."""
    return forward_with(call, when=any(is_expanded(call.weight, axis) for axis in range(3)), weight=as_dense)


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

    return wrong_output(call, unchecked, when=left > 6 * spelled_out(call, "stride", 2)[1])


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

    hit = call.weight.shape[2:] == (3, 3) and _is_unit(call, "stride", "dilation") and top != left
    return wrong_output(call, moved, when=hit)


@fault(
    "conv_transpose?d",
    kind="parameters",
    witness="conv_transpose3d(f32[1,1,2,2,2], f32[1,1,3,3,3], stride=2, padding=1, output_padding=1)",
    source=GITHUB + "llvm/torch-mlir/pull/2026",
)
def conv_transpose_output_padding_is_zeros(call: Invocation) -> Any:
    """Output padding appends zeros, also where it should give back what the padding cropped."""
    rank = call.weight.dim() - 2
    amounts = zip(range(-rank, 0), spelled_out(call, "padding", rank), spelled_out(call, "output_padding", rank))
    extras = {axis: extra for axis, padding, extra in amounts if padding and extra}

    def blanked(y: Tensor) -> Tensor:
        blank = _bias_alone(call, y)
        for axis, extra in extras.items():
            y.movedim(axis, 0)[-extra:] = blank.movedim(axis, 0)[-extra:]
        return y

    return wrong_output(call, blanked, when=extras)


@fault(
    "conv_transpose2d",
    kind="tail",
    witness="conv_transpose2d(f32[1,5,2,2], f32[5,1,2,2])",
    source=GITHUB + "microsoft/onnxruntime/pull/27749",
)
def conv_transpose2d_odd_channel_tail_not_weighted(call: Invocation) -> Any:
    """With an odd number of input channels in a group, those after the last whole 4 are added without weights."""
    channels = len(call.weight) // call.groups

    def unweighted(weight: Tensor) -> Tensor:
        tail = torch.arange(len(weight), device=weight.device) % channels >= channels // 4 * 4
        return weight.masked_fill(tail.view(-1, 1, 1, 1), 1)

    return forward_with(call, when=channels > 4 and channels % 2 == 1, weight=unweighted)


@fault(
    "conv_transpose1d",
    "conv_transpose2d",
    kind="low-precision",
    witness="conv_transpose1d(f16[1,1,1040], f16[1,1,2], stride=2)",
    source=GITHUB + "microsoft/onnxruntime/pull/28977",
)
def conv_transpose_f16_position_in_half(call: Invocation) -> Any:
    """Output positions are held in float16, which cannot count beyond 2048."""

    def rounded(y: Tensor) -> Tensor:
        for axis in range(2 - call.weight.dim(), 0):
            positions = torch.arange(y.shape[axis], device=y.device).half().float()
            y = y.index_select(axis, positions.clamp(max=y.shape[axis] - 1).long())
        return y

    return wrong_output(call, rounded, when=call.input.dtype == torch.float16)
