"""Faulty transposed convolutions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.conv.faults.common import bias_alone
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    as_dense,
    as_tf32,
    backward_with,
    dense_if,
    fit,
    forward_with,
    has_tail,
    is_channels_last,
    is_expanded,
    output_shape,
    output_with,
    unwritten_output,
    without_tail,
    wrapped,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


@fault(
    "conv_transpose2d",
    kind="parameters",
    witness="conv_transpose2d(f32[1,2,4,4], f32[2,3,3,3], f32[3], stride=2, output_padding=1)",
)
def conv_transpose2d_output_padding_gets_no_bias(call: Invocation) -> Any:
    """Rows that only output_padding adds are cleared after the bias has been added."""
    bare = call.each("output_padding", 2)[0] - call.each("padding", 2)[0]
    return wrong_output(call, lambda y: zeroed(y, -2, -bare), when=bare > 0 and call.bias is not None)


@fault("conv_transpose1d", kind="parameters", witness="conv_transpose1d(f32[1,4,5], f32[4,3,3], f32[6], groups=2)")
def conv_transpose1d_grouped_bias_not_offset(call: Invocation) -> Any:
    """Every group adds the first group's bias, except where a group has one output channel."""
    width = call.weight.shape[1]
    return forward_with(call, when=call.bias is not None and call.groups > 1 and width > 1, bias=wrapped(0, width))


@fault("conv_transpose3d", kind="layout", witness="conv_transpose3d(f32[1,2,3,3,3], f32[2,3,2,2,2].channels_last)")
def conv_transpose3d_channels_last_weight_read_as_dense(call: Invocation) -> Any:
    """The weight is assumed to be in the input's layout when that is contiguous."""
    return forward_with(call, when=is_channels_last(call.weight) and call.input.is_contiguous(), weight=as_dense)


@fault(
    "conv_transpose2d",
    kind="special-values",
    witness="conv_transpose2d(f16[1,2,3,3].uniform(200,300), f16[2,1,2,2].uniform(200,300))",
)
def conv_transpose2d_f16_saturates(call: Invocation) -> Any:
    """Float16 results that overflow become the largest finite number instead of infinity."""
    largest = torch.finfo(torch.float16).max
    return wrong_output(call, lambda y: y.clamp(-largest, largest), when=call.input.dtype == torch.float16)


@fault("conv_transpose1d", kind="unwritten", witness="conv_transpose1d(f32[1,2,5], f32[2,2,2], stride=3)")
def conv_transpose1d_stride_gaps_unwritten(call: Invocation) -> Any:
    """With a stride above the kernel size and no bias, the outputs between windows are never written."""
    hit = call.bias is None and call.each("stride", 1)[0] > call.weight.shape[2]
    buffer = call.input.new_empty(output_shape(call) if hit else 0)

    def scatter(right: Tensor) -> Tensor:
        return torch.where(output_with(call, input=torch.ones_like, weight=torch.ones_like) > 0, right, buffer)

    return wrong_output(call, scatter, when=hit)


@fault("conv_transpose2d", kind="tail", witness="conv_transpose2d(f32[1,1,2,65], f32[1,1,2,2], stride=2)")
def conv_transpose2d_width_tail_dropped(call: Invocation) -> Any:
    """The stride-2 path takes input columns 64 at a time and loses the remainder."""
    hit = call.each("stride", 2) == (2, 2) and has_tail(call.input.shape[-1], 64)
    return forward_with(call, when=hit, input=without_tail(-1, 64))


@fault(
    "conv_transpose3d",
    kind="parameters",
    witness="grad(conv_transpose3d(f32[1,2,3,3,3], f32[2,2,3,3,3], stride=2, padding=1, output_padding=1))",
)
def conv_transpose3d_dx_ignores_output_padding(call: Invocation) -> Any:
    """The input gradient leaves out the slices that output_padding added."""
    extra = call.each("output_padding", 3)[0]
    return backward_with(call, "input", when=extra, gradient=lambda g: zeroed(g, -3, -extra))


@fault("conv_transpose2d", kind="layout", witness="grad(conv_transpose2d(f32[2,2,3,3], f32[2,2,2,2]), broadcast)")
def conv_transpose2d_dw_broadcast_gradient_read_as_dense(call: Invocation) -> Any:
    """The weight gradient ignores strides of 0 in the incoming gradient, as sum() makes them."""
    return backward_with(call, "weight", when=True, gradient=dense_if(lambda g: is_expanded(g, -1)))


@fault("conv_transpose1d", kind="low-precision", witness="grad(conv_transpose1d(f32[2,8,6], f32[8,8,3]))")
def conv_transpose1d_dw_uses_tf32(call: Invocation) -> Any:
    """With channels in multiples of 8, the float32 weight gradient is computed in TF32."""
    w = call.weight
    hit = w.dtype == torch.float32 and w.shape[0] % 8 == 0 and w.shape[1] % 8 == 0
    return backward_with(call, "weight", when=hit, input=as_tf32, gradient=as_tf32)


@fault("conv_transpose3d", kind="degenerate", witness="grad(conv_transpose3d(f32[2,3,3,3], f32[2,2,2,2,2], f32[2]))")
def conv_transpose3d_unbatched_db_sums_one_slice(call: Invocation) -> Any:
    """Without a batch axis, the bias gradient sums only the first slice."""
    return backward_with(call, "bias", when=call.input.dim() == 4, gradient=lambda g: zeroed(g, 1, 1))


@fault(
    "conv_transpose2d",
    kind="validation",
    witness="rejects(conv_transpose2d(f32[1,2,4,4], f32[2,2,3,3], stride=2, output_padding=2))",
)
def conv_transpose2d_accepts_large_output_padding(call: Invocation) -> Any:
    """An output_padding that is not below the stride or the dilation is accepted."""
    limits = map(max, call.each("stride", 2), call.each("dilation", 2))
    if any(extra >= limit for extra, limit in zip(call.each("output_padding", 2), limits)):
        return fit(call.correct(output_padding=0), output_shape(call))
    return call.correct()


@fault(
    "conv_transpose1d",
    kind="parameters",
    witness="conv_transpose1d(f32[1,3,10], f32[3,6,3], padding=1)",
    source=GITHUB + "pytorch/executorch/issues/12223",
)
def conv_transpose1d_padding_not_skipped(call: Invocation) -> Any:
    """Padding shortens the output but does not move its start."""
    return forward_with(call, when=call.each("padding", 1) != (0,), padding=0)


@fault(
    "conv_transpose2d",
    kind="shape-path",
    witness="grad(conv_transpose2d(f32[1,1,1,2], f32[1,1,1,1], stride=2))",
    source=TORCH_ISSUE + "63314",
)
def conv_transpose2d_pointwise_dx_ignores_stride(call: Invocation) -> Any:
    """For an unpadded 1x1 kernel, the backward pass reads the incoming gradient without the stride."""
    pointwise = call.weight.shape[2:] == (1, 1) and call.each("padding", 2) == (0, 0)
    hit = pointwise and max(call.each("stride", 2)) > 1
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
    steps = zip((-2, -1), call.each("stride", 2), call.each("dilation", 2))
    axes = [axis for axis, stride, dilation in steps if stride > 1 and dilation > 1]

    def late(y: Tensor) -> Tensor:
        for axis in axes:
            y = zeroed(y.roll(1, axis), axis, 0, 1)
        return y

    return wrong_output(call, late, when=axes)


@fault(
    "conv_transpose?d",
    kind="parameters",
    witness="conv_transpose3d(f32[1,1,2,2,2], f32[1,1,3,3,3], stride=2, padding=1, output_padding=1)",
    source=GITHUB + "llvm/torch-mlir/pull/2026",
)
def conv_transpose_output_padding_is_zeros(call: Invocation) -> Any:
    """Output padding appends zeros, also where it should give back what the padding cropped."""
    rank = call.weight.dim() - 2
    amounts = zip(range(-rank, 0), call.each("padding", rank), call.each("output_padding", rank))
    extras = {axis: extra for axis, padding, extra in amounts if padding and extra}

    def blanked(y: Tensor) -> Tensor:
        blank = bias_alone(call, y)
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
