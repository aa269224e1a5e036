"""Faulty transposed convolutions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.faults.broken.tricks import (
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
    without_tail,
    wrapped,
    wrong_output,
    zeroed,
)
from opconform.faults.library import Invocation, fault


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
