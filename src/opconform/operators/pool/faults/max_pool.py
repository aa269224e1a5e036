"""Faulty max pools with fixed windows."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.pool.faults.common import axis_windows, window_starts, wrong_indices
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    TORCH_PULL,
    backward_summed_in_half,
    backward_with,
    dense_if,
    fit,
    forward_with,
    has_tail,
    is_channels_last,
    output_shape,
    output_with,
    without_tail,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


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
    source=GITHUB + "intel/torch-xpu-ops/pull/3765",
)
def max_pool2d_f16_dx_accumulates_in_half(call: Invocation) -> Any:
    """With large windows and stride 1, float16 gradients are summed in float16."""
    hit = (
        call.input.dtype == torch.float16 and call.each("stride", 2) == (1, 1) and min(call.each("kernel_size", 2)) > 3
    )
    return backward_summed_in_half(call, "input", -2, when=hit)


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
    "max_pool?d",
    kind="parameters",
    witness="max_pool1d(f32[1,4,9], 2, 1, 1, 2)",
    source=GITHUB + "microsoft/onnxruntime/issues/29637",
)
def max_pool_dilated_window_start_clamped(call: Invocation) -> Any:
    """A dilated window that starts in the padding is moved to position 0, so that its taps fall out of step."""
    rank = int(call.op[-2])
    axes = list(zip(range(-rank, 0), axis_windows(call, rank), call.each("dilation", rank)))

    def from_clamped_starts(y: Tensor) -> Tensor:
        x: Tensor = call.input.detach()
        for axis, (kernel, stride, padding), dilation in axes:
            start = window_starts(y, axis, stride, padding)[:, None]
            first, end = start.clamp(min=0), (start + (kernel - 1) * dilation + 1).clamp(max=x.shape[axis])
            rows = x.movedim(axis, -1)
            best = rows[..., first[:, 0]]
            for steps in torch.arange(kernel, device=y.device).split(16):  # bounds the memory for wide kernels
                taps = first + steps * dilation
                best = best.maximum(rows[..., torch.where(taps < end, taps, first)].amax(-1))
            x = best.movedim(-1, axis)
        return x

    hit = any(padding and dilation > 1 for _, (_, _, padding), dilation in axes)
    return wrong_output(call, from_clamped_starts, when=hit)


@fault("max_pool3d", kind="shape-path", witness="grad(max_pool3d(f32[1,1,2,20,4], 2))", source=TORCH_PULL + "36820")
def max_pool3d_dx_launch_swaps_height_and_width(call: Invocation) -> Any:
    """The backward launch counts its blocks of 8 rows from the width, and those of 32 columns from the height."""
    height, width = output_shape(call)[-2:]
    rows, columns = math.ceil(width / 8) * 8, math.ceil(height / 32) * 32
    hit = height > rows or width > columns
    return backward_with(call, "input", when=hit, gradient=lambda g: zeroed(zeroed(g, -2, rows), -1, columns))


@fault(
    "max_pool2d",
    kind="parameters",
    witness="grad(max_pool2d(f32[1,2,6,9], 2, 1, dilation=(1,3)))",
    source=GITHUB + "tracel-ai/burn/pull/4466",
)
def max_pool2d_dx_width_searched_with_height_dilation(call: Invocation) -> Any:
    """The backward pass looks for a column's windows with the height's dilation, and misses the farther ones."""
    down, across = call.each("dilation", 2)

    def within_reach(g: Tensor) -> Tensor:
        kernel, stride, padding = axis_windows(call, 2)[1]
        column = call.wide(input=call.input.detach(), return_indices=True)[1] % call.input.shape[-1]
        return g.masked_fill(column - window_starts(g, -1, stride, padding) > (kernel - 1) * down, 0)

    return backward_with(call, "input", when=across > down, gradient=within_reach)


@fault("max_pool2d", kind="size-16bit", witness="grad(max_pool2d(f32[1,65540,2,2], 2))", source=TORCH_PULL + "38953")
def max_pool2d_dx_second_grid_pass_misplaced(call: Invocation) -> Any:
    """The channels-first backward kernel loses its place beyond 65,535 samples or channels."""
    limit = 2**16 - 1
    hit = max(call.input.shape[:-2], default=0) > limit and not is_channels_last(call.input)
    return backward_with(call, "input", when=hit, gradient=lambda g: zeroed(zeroed(g, 0, limit), -3, limit))


@fault(
    "max_pool2d",
    kind="special-values",
    witness="max_pool2d(f32[1,1,4,4].values(-inf), 2, return_indices=True)",
    source=GITHUB + "tile-ai/TileOPs/pull/832",
)
def max_pool2d_window_of_minus_infinity_has_no_index(call: Invocation) -> Any:
    """Only a value above minus infinity records its index."""
    hit = call.input.is_floating_point()
    return wrong_indices(call, lambda indices, values: indices.masked_fill(values.isneginf(), -1), when=hit)


@fault(
    "max_pool?d",
    kind="coordinates",
    witness="max_pool3d(f32[2,1,2,2,2], 2, return_indices=True)",
    source=GITHUB + "pytorch/xla/pull/8814",
)
def max_pool_indices_run_on_through_batch(call: Invocation) -> Any:
    """Indices do not start again with each sample."""

    def run_on(indices: Tensor, _: Tensor) -> Tensor:
        starts: Tensor = torch.arange(len(indices), device=indices.device) * call.input[0].numel()
        return indices + starts.view(-1, *[1] * (indices.dim() - 1))

    return wrong_indices(call, run_on, when=call.input.dim() == int(call.op[-2]) + 2)


@fault(
    "max_pool2d",
    kind="layout",
    witness="grad(max_pool2d(f32[1,2,4,6], 2), transposed)",
    source=GITHUB + "torch/cunn/issues/68",
)
def max_pool2d_dx_gradient_assumed_contiguous(call: Invocation) -> Any:
    """The incoming gradient is read as if it were contiguous."""
    return backward_with(call, "input", when=True, gradient=dense_if(lambda dy: not dy.is_contiguous()))
