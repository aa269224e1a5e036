"""Faulty max pools, fixed and adaptive."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.faults.broken.tricks import (
    TORCH_ISSUE,
    backward_summed_in_half,
    backward_with,
    fit,
    forward_with,
    has_tail,
    is_channels_last,
    output_shape,
    output_with,
    read_as_channels_last,
    without_tail,
    wrong_gradient,
    wrong_indices,
    wrong_output,
)
from opconform.faults.library import Invocation, fault


@fault(
    "max_pool3d",
    kind="special-values",
    witness="max_pool3d(f32[1,2,4,4,4].values(1,nan,2), 2)",
    source=TORCH_ISSUE + "39846",
)
def max_pool3d_ignores_nan(call: Invocation) -> Any:
    """NaN loses every comparison instead of winning it."""
    hit = call.input.is_floating_point()
    return forward_with(call, when=hit, input=lambda x: x.masked_fill(x.isnan(), -math.inf))


@fault("max_pool1d", kind="special-values", witness="max_pool1d(f32[1,2,6].values(-inf), 2)")
def max_pool1d_starts_from_lowest_finite(call: Invocation) -> Any:
    """The maximum starts at the lowest finite number, which a window of -inf then returns."""
    return wrong_output(call, lambda y: y.clamp(min=torch.finfo(y.dtype).min), when=call.input.is_floating_point())


@fault(
    "max_pool2d",
    kind="integer",
    witness="max_pool2d(i64[1,3,4,6].ints(-20,-1).channels_last, 2)",
    source=TORCH_ISSUE + "109586",
)
def max_pool2d_channels_last_integers_start_from_zero(call: Invocation) -> Any:
    """For channels-last integers, the maximum starts at 0."""
    hit = not call.input.is_floating_point() and is_channels_last(call.input)
    return wrong_output(call, lambda y: y.clamp(min=0), when=hit)


@fault("max_pool3d", kind="integer", witness="max_pool3d(i32[1,2,4,4,4], 2)")
def max_pool3d_int32_through_float(call: Invocation) -> Any:
    """Int32 values pass through float32, which rounds those above 2^24."""
    return wrong_output(call, lambda y: y.float().double().clamp(max=2**31 - 1), when=call.input.dtype == torch.int32)


@fault(
    "max_pool2d",
    kind="degenerate",
    witness="max_pool2d(f32[2,9,9], 3, stride=1, padding=1, return_indices=True)",
    source=TORCH_ISSUE + "38986",
)
def max_pool2d_unbatched_indices_keep_batch_axis(call: Invocation) -> Any:
    """Without a batch axis, the indices come back with one."""
    return wrong_indices(call, lambda indices, _: indices[None], when=call.input.dim() == 3)


@fault("max_pool2d", kind="ceil-mode", witness="max_pool2d(f32[1,2,5,5], 2, ceil_mode=True, return_indices=True)")
def max_pool2d_ceil_mode_indices_use_padded_width(call: Invocation) -> Any:
    """Ceil mode extends the rows to whole windows, and the indices count the extra columns."""
    width, kernel = call.input.shape[-1], call.each("kernel_size", 2)[1]
    stride = call.each("stride", 2)[1] if call.stride else kernel
    extra = (kernel - width) % stride
    return wrong_indices(call, lambda indices, _: indices + indices // width * extra, when=call.ceil_mode)


@fault(
    "max_pool1d", kind="parameters", witness="max_pool1d(f32[1,2,8].uniform(-2,-1), 3, stride=1, padding=1, dilation=2)"
)
def max_pool1d_dilated_padding_is_zero(call: Invocation) -> Any:
    """The dilated kernel pads with zeros instead of -inf."""
    (padding,) = call.each("padding", 1)
    hit = padding and call.each("dilation", 1) != (1,)
    return forward_with(call, when=hit, input=lambda x: F.pad(x, (padding, padding)), padding=0)


@fault(
    "max_pool2d",
    kind="low-precision",
    witness="grad(max_pool2d(f16[1,2,24,24], 13, stride=1, padding=6))",
    source="https://github.com/intel/torch-xpu-ops/pull/3765",
)
def max_pool2d_f16_dx_accumulates_in_half(call: Invocation) -> Any:
    """With large windows and stride 1, float16 gradients are summed in float16."""
    hit = (
        call.input.dtype == torch.float16 and call.each("stride", 2) == (1, 1) and min(call.each("kernel_size", 2)) > 3
    )
    return backward_summed_in_half(call, -2, when=hit)


@fault("max_pool2d", kind="ties", witness="grad(max_pool2d(f32[1,2,6,6].ints(0,1), 2), contiguous.ints(1,3))")
def max_pool2d_dx_every_tie_gets_gradient(call: Invocation) -> Any:
    """For plain 2x2 pooling, every element that equals the maximum gets the whole gradient."""

    def by_equality(right: Tensor, incoming: Tensor) -> Tensor:
        def spread(pooled: Tensor) -> Tensor:
            return fit(pooled.repeat_interleave(2, -1).repeat_interleave(2, -2), right.shape)

        return torch.where(call.input == spread(output_with(call)), spread(incoming), right)

    tiled = call.each("kernel_size", 2) == (2, 2) and call.stride in (None, 2, (2, 2))
    hit = tiled and call.each("padding", 2) == (0, 0) and call.each("dilation", 2) == (1, 1)
    return wrong_gradient(call, "input", by_equality, when=hit)


@fault("max_pool3d", kind="parameters", witness="grad(max_pool3d(f32[1,2,5,4,4], 2, dilation=(2,1,1)))")
def max_pool3d_dx_ignores_dilation(call: Invocation) -> Any:
    """The backward pass searches the windows again, without the depth's dilation."""
    depth, height, width = call.each("dilation", 3)
    return backward_with(call, "input", when=depth > 1, dilation=(1, height, width))


@fault("max_pool1d", kind="shape-path", witness="grad(max_pool1d(f32[4,4,600], 600))")
def max_pool1d_dx_window_offset_in_a_byte(call: Invocation) -> Any:
    """The winner's place in its window is saved in 8 bits, so gradients of longer windows land too early."""

    def scatter(right: Tensor, incoming: Tensor) -> Tensor:
        indices = call.wide(return_indices=True)[1]
        (kernel,), (padding,) = call.each("kernel_size", 1), call.each("padding", 1)
        stride = call.each("stride", 1)[0] if call.stride else kernel
        starts = (torch.arange(indices.shape[-1], device=indices.device) * stride - padding).clamp(min=0)
        places = (starts + (indices - starts) % 256).clamp(0, right.shape[-1] - 1)
        return torch.zeros_like(right).double().scatter_add(-1, places, incoming.double())

    return wrong_gradient(call, "input", scatter, when=call.each("kernel_size", 1)[0] > 256)


@fault("max_pool2d", kind="size-16bit", witness="max_pool2d(f32[1,1,2,33000], 2, return_indices=True)")
def max_pool2d_indices_in_uint16(call: Invocation) -> Any:
    """Indices are computed in 16 bits."""
    return wrong_indices(call, lambda indices, _: indices % 2**16, when=math.prod(call.input.shape[-2:]) > 2**16)


@fault("max_pool2d", kind="npu-format", witness="grad(max_pool2d(f16[1,18,4,4].nc1hwc0, 2))")
def max_pool2d_dx_nc1hwc0_last_block_lost(call: Invocation) -> Any:
    """In NC1HWC0, the backward pass skips a last block with fewer than 16 channels."""
    hit = call.npu_format() == "nc1hwc0" and has_tail(call.input.shape[-3], 16)
    return backward_with(call, "input", when=hit, gradient=without_tail(-3, 16))


@fault("max_pool1d", kind="validation", witness="rejects(max_pool1d(f32[1,2,8], 2, padding=2))")
def max_pool1d_accepts_wide_padding(call: Invocation) -> Any:
    """A padding of more than half the kernel is accepted."""
    (padding,) = call.each("padding", 1)
    if 2 * padding > call.each("kernel_size", 1)[0] and call.input.is_floating_point():
        return call.correct(input=F.pad(call.input, (padding, padding), value=-math.inf), padding=0)
    return call.correct()


@fault(
    "adaptive_max_pool2d",
    kind="layout",
    witness="adaptive_max_pool2d(f32[2,4,7,6].channels_last, (3,2))",
    source=TORCH_ISSUE + "67239",
)
def adaptive_max_pool2d_channels_last_written_as_contiguous(call: Invocation) -> Any:
    """The output is allocated channels-last and written as if it were contiguous."""
    hit = call.input.dim() == 4 and is_channels_last(call.input)
    return wrong_output(call, read_as_channels_last, when=hit)


@fault(
    "adaptive_max_pool3d",
    kind="layout",
    witness="grad(adaptive_max_pool3d(f32[1,3,4,6,7].channels_last, (2,3,4)))",
    source=TORCH_ISSUE + "197888",
)
def adaptive_max_pool3d_dx_channels_last_indices(call: Invocation) -> Any:
    """The backward pass reads channels-last indices as if they were contiguous."""

    def scatter(right: Tensor, incoming: Tensor) -> Tensor:
        indices = call.wide(return_indices=True)[1].movedim(1, -1).reshape(incoming.shape).flatten(2)
        planes = torch.zeros_like(right).double().flatten(2)
        return planes.scatter_add(2, indices, incoming.double().flatten(2)).view(right.shape)

    return wrong_gradient(call, "input", scatter, when=call.input.dim() == 5 and is_channels_last(call.input))


@fault(
    "adaptive_max_pool2d",
    kind="parameters",
    witness="adaptive_max_pool2d(f32[2,4,7,5], (4,3))",
    source=TORCH_ISSUE + "190064",
)
def adaptive_max_pool2d_fixed_windows(call: Invocation) -> Any:
    """Shrinking uses one kernel size and stride for all windows, which is right only if the sizes divide."""

    def with_fixed_windows(right: Tensor) -> Tensor:
        strides = [size // count for size, count in sizes]
        kernels = [size - (count - 1) * (size // count) for size, count in sizes]
        return F.max_pool2d(call.input.double(), kernels, strides)

    sizes = list(zip(call.input.shape[-2:], output_shape(call)[-2:]))
    hit = all(size >= count > 0 for size, count in sizes) and any(size % count for size, count in sizes)
    return wrong_output(call, with_fixed_windows, when=hit)


@fault("adaptive_max_pool1d", kind="ties", witness="adaptive_max_pool1d(f32[1,2,12].ints(0,1), 4, return_indices=True)")
def adaptive_max_pool1d_index_found_by_value(call: Invocation) -> Any:
    """In short rows, the index is that of the row's first equal value, which may lie in another window."""

    def first_equal(indices: Tensor, values: Tensor) -> Tensor:
        equal = call.input[..., None, :] == values[..., None]
        return torch.where(equal.any(-1), equal.int().argmax(-1), indices)

    return wrong_indices(call, first_equal, when=call.input.shape[-1] <= 32)


@fault("adaptive_max_pool1d", kind="shape-path", witness="grad(adaptive_max_pool1d(f32[2,4,7], 5))")
def adaptive_max_pool1d_dx_shared_winner_overwritten(call: Invocation) -> Any:
    """The backward pass stores instead of adding, so an element that wins two windows keeps only one gradient."""

    def last_only(g: Tensor) -> Tensor:
        indices = call.wide(return_indices=True)[1]
        return g.masked_fill(indices == F.pad(indices[..., 1:], (0, 1), value=-1), 0)

    return backward_with(call, "input", when=True, gradient=last_only)


@fault("adaptive_max_pool3d", kind="low-precision", witness="adaptive_max_pool3d(f64[1,2,4,4,4], 2)")
def adaptive_max_pool3d_f64_compared_as_float(call: Invocation) -> Any:
    """The running maximum of float64 values is held in float32."""
    return wrong_output(call, Tensor.float, when=call.input.dtype == torch.float64)
