"""Faulty average pools with fixed windows."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.pool.faults.common import axis_windows, window_starts
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    TORCH_PULL,
    backward_with,
    dense_if,
    fit,
    forward_with,
    is_channels_last,
    is_expanded,
    output_with,
    stale,
    unwritten_gradient,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


@fault(
    "avg_pool2d",
    kind="layout",
    witness="grad(avg_pool2d(f32[2,3,5,6].channels_last, 2, stride=1, padding=1))",
    source=TORCH_ISSUE + "188344",
)
def avg_pool2d_dx_channels_last_ignores_padding(call: Invocation) -> Any:
    """The channels-last backward kernel does not subtract the padding from a window's position."""
    top, left = call.each("padding", 2)
    hit = is_channels_last(call.input) and top + left > 0
    return backward_with(call, "input", when=hit, input=lambda x: F.pad(x, (0, 2 * left, 0, 2 * top)), padding=0)


@fault(
    "avg_pool2d",
    kind="layout",
    witness="grad(avg_pool2d(f32[3,4,6,8].channels_last, 2), broadcast)",
    source=TORCH_PULL + "189233",
)
def avg_pool2d_dx_channels_last_broadcast_gradient(call: Invocation) -> Any:
    """The channels-last backward kernel ignores strides of 0 in the incoming gradient."""
    return backward_with(call, "input", when=is_channels_last(call.input), gradient=dense_if(is_expanded))


@fault(
    "avg_pool2d",
    kind="state",
    witness="avg_pool2d(f32[1,2,6,6], 2, divisor_override=2); avg_pool2d(f32[1,2,6,6], 2, divisor_override=3)",
    source=TORCH_PULL + "94348",
)
def avg_pool2d_plan_ignores_divisor(call: Invocation) -> Any:
    """The cached plan's key leaves out divisor_override."""
    return call.correct(divisor_override=stale(call, "divisor_override"))


@fault(
    "avg_pool2d",
    kind="parameters",
    witness="avg_pool2d(f32[1,2,6,6], 3, padding=1, count_include_pad=False, divisor_override=5)",
    source=GITHUB + "pytorch/executorch/pull/18616",
)
def avg_pool2d_divisor_ignored_without_pad_count(call: Invocation) -> Any:
    """divisor_override is ignored when the padding is not counted."""
    return forward_with(call, when=not call.count_include_pad, divisor_override=None)


@fault(
    "avg_pool2d",
    kind="ceil-mode",
    witness="avg_pool2d(f32[1,2,6,6], 3, stride=2, padding=1, ceil_mode=True)",
    source=GITHUB + "microsoft/onnxruntime/pull/29629",
)
def avg_pool2d_ceil_mode_counts_overhang(call: Invocation) -> Any:
    """In ceil mode with padding, the divisor counts the part of a window that hangs beyond the padding."""
    hit = call.ceil_mode and call.count_include_pad and call.divisor_override is None and any(call.each("padding", 2))
    return forward_with(call, when=hit, divisor_override=math.prod(call.each("kernel_size", 2)))


@fault(
    "avg_pool1d",
    kind="ceil-mode",
    witness="avg_pool1d(f32[1,3,6], 1, stride=2, ceil_mode=True)",
    source=GITHUB + "apache/tvm/issues/14998",
)
def avg_pool1d_ceil_mode_keeps_empty_window(call: Invocation) -> Any:
    """In ceil mode, a last window that starts beyond the input is kept, so the output is too long."""
    (kernel,), (padding,) = call.each("kernel_size", 1), call.each("padding", 1)
    stride = call.each("stride", 1)[0] if call.stride else kernel
    count = math.ceil((call.input.shape[-1] + 2 * padding - kernel) / stride) + 1
    return wrong_output(call, lambda y: fit(y, (*y.shape[:-1], count)), when=call.ceil_mode)


@fault("avg_pool3d", kind="ceil-mode", witness="grad(avg_pool3d(f32[1,2,4,4,5], 2, ceil_mode=True))")
def avg_pool3d_dx_ceil_mode_dropped(call: Invocation) -> Any:
    """The backward pass counts windows in floor mode, so the last ones pass no gradient."""
    fits = all(size >= kernel for size, kernel in zip(call.input.shape[-3:], call.each("kernel_size", 3)))
    return backward_with(call, "input", when=call.ceil_mode and fits, ceil_mode=False)


@fault(
    "avg_pool1d",
    kind="statistics",
    witness="avg_pool1d(f32[1,1,2000].values(3400000.5,2900000.25,0,0,0,0,0), 3, stride=1)",
    source=TORCH_PULL + "180115",
)
def avg_pool1d_running_sum_cancels(call: Invocation) -> Any:
    """Long float32 rows with stride 1 are pooled as differences of a running sum, which loses small values."""
    (kernel,) = call.each("kernel_size", 1)

    def from_prefix_sums(_: Tensor) -> Tensor:
        sums = F.pad(call.input.cumsum(-1), (1, 0))
        return (sums[..., kernel:] - sums[..., :-kernel]) / kernel

    plain = call.each("stride", 1) == (1,) and call.each("padding", 1) == (0,)
    hit = plain and call.input.dtype == torch.float32 and call.input.shape[-1] > 1024
    return wrong_output(call, from_prefix_sums, when=hit)


@fault(
    "avg_pool1d",
    kind="degenerate",
    witness="avg_pool1d(f32[1,1,1], 3, stride=1, padding=1)",
    source=TORCH_ISSUE + "143720",
)
def avg_pool1d_one_element_copied(call: Invocation) -> Any:
    """A row of one element is copied, though the padding should count."""
    return forward_with(call, when=call.input.shape[-1] == 1, count_include_pad=False)


@fault("avg_pool2d", kind="integer", witness="avg_pool2d(i64[1,2,6,6].ints(-9,-1), 2)")
def avg_pool2d_integer_division_floors(call: Invocation) -> Any:
    """Integer averages are rounded down instead of towards zero."""

    def floored(right: Tensor) -> Tensor:
        exact = output_with(call, input=Tensor.double)
        return right - ((exact < 0) & (exact != exact.floor())).to(right.dtype)

    return wrong_output(call, floored, when=not call.input.is_floating_point())


@fault(
    "avg_pool3d",
    kind="npu-format",
    witness="avg_pool3d(f16[1,2,4,4,4].ndc1hwc0, 3, padding=1, count_include_pad=False)",
)
def avg_pool3d_ndc1hwc0_counts_padding(call: Invocation) -> Any:
    """The NDC1HWC0 kernel always counts the padding."""
    return forward_with(call, when=call.npu_format() == "ndc1hwc0", count_include_pad=True)


@fault("avg_pool3d", kind="size-16bit", witness="grad(avg_pool3d(f32[2,33000,1,1,2], (1,1,2)))")
def avg_pool3d_dx_plane_grid_limit(call: Invocation) -> Any:
    """The backward pass launches one block for each plane, and no more than 65,535 of them."""
    hit = math.prod(call.input.shape[:-3]) > 65535
    return wrong_gradient(call, "input", lambda dx, _: zeroed(dx.flatten(0, -4), 0, 65535).view(dx.shape), when=hit)


@fault("avg_pool3d", kind="validation", witness="rejects(avg_pool3d(f32[1,2,4,4,4], 2, divisor_override=0))")
def avg_pool3d_accepts_zero_divisor(call: Invocation) -> Any:
    """A divisor_override of 0 is taken for none."""
    return call.correct(divisor_override=call.divisor_override or None)


@fault(
    "avg_pool2d",
    kind="parameters",
    witness="avg_pool2d(f32[1,1,6,6], (3,2), 1, (1,0), count_include_pad=False)",
    source=GITHUB + "llvm/torch-mlir/pull/4144",
)
def avg_pool2d_clamped_divisor_axes_reversed(call: Invocation) -> Any:
    """The divisor that leaves out the padding takes each axis's kernel, stride and padding from the other axis."""
    windows = axis_windows(call, 2)

    def divisor(y: Tensor, order: list[tuple[int, int, int]]) -> Tensor:
        counts = []
        for axis, (kernel, stride, padding) in zip((-2, -1), order):
            start = window_starts(y, axis, stride, padding)
            counts.append(((start + kernel).clamp(max=call.input.shape[axis]) - start.clamp(min=0)).clamp(min=1))
        return torch.outer(*counts)

    clamped = not call.count_include_pad and call.divisor_override is None and any(pad for _, _, pad in windows)
    hit = clamped and windows[0] != windows[1] and call.input.is_floating_point()
    return wrong_output(call, lambda y: output_with(call) * divisor(y, windows) / divisor(y, windows[::-1]), when=hit)


@fault(
    "avg_pool2d",
    kind="ceil-mode",
    witness="grad(avg_pool2d(f32[1,1,1,5], (1,2), ceil_mode=True))",
    source=GITHUB + "tracel-ai/burn/issues/5604",
)
def avg_pool2d_dx_overhang_divided_by_whole_kernel(call: Invocation) -> Any:
    """When padding counts, the backward pass divides a window that overhangs by the whole kernel's size."""
    hit = call.ceil_mode and call.count_include_pad and call.divisor_override is None
    return backward_with(call, "input", when=hit, divisor_override=math.prod(call.each("kernel_size", 2)))


@fault(
    "avg_pool1d",
    kind="unwritten",
    witness="grad(avg_pool1d(f32[1,2,6], 3, 1))",
    source=GITHUB + "tracel-ai/burn/issues/5296",
)
def avg_pool1d_dx_even_channels_unwritten(call: Invocation) -> Any:
    """With an even number of channels, the backward pass never writes its result."""
    return unwritten_gradient(call, "input", 0, 0, when=call.input.shape[-2] % 2 == 0)


@fault(
    "avg_pool2d",
    "avg_pool3d",
    kind="parameters",
    witness="avg_pool2d(f32[1,1,4,4], 3, 1, (1,0))",
    source=GITHUB + "microsoft/onnxruntime/pull/27375",
)
def avg_pool_divisor_ends_at_other_axis_padding(call: Invocation) -> Any:
    """When padding counts, the first two axes each end their windows by the other's padding to find the divisor."""
    rank = int(call.op[-2])
    kernel, pads = call.each("kernel_size", rank), call.each("padding", rank)
    strides = call.each("stride", rank) if call.stride else kernel

    def rescaled(y: Tensor) -> Tensor:
        y = y.double()
        for index in range(rank - 1):
            axis = index - rank
            starts = torch.arange(y.shape[axis], device=y.device, dtype=y.dtype) * strides[index] - pads[index]
            room = call.input.shape[axis] - starts
            right, wrong = ((room + pad).clamp(1, kernel[index]) for pad in (pads[index], pads[1 - index]))
            y = (y.movedim(axis, -1) * (right / wrong)).movedim(-1, axis)
        return y

    hit = call.count_include_pad and call.divisor_override is None and pads[0] != pads[1]
    return wrong_output(call, rescaled, when=hit and call.input.is_floating_point())
