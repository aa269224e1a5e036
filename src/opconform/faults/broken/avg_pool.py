"""Faulty average pools, fixed and adaptive."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.faults.broken.tricks import (
    TORCH_ISSUE,
    TORCH_PULL,
    backward_with,
    dense_if,
    every,
    fit,
    forward_with,
    gradient_with,
    has_tail,
    is_channels_last,
    is_expanded,
    is_transposed,
    output_shape,
    output_with,
    stale,
    without_tail,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.faults.library import Invocation, fault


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
    source="https://github.com/pytorch/executorch/pull/18616",
)
def avg_pool2d_divisor_ignored_without_pad_count(call: Invocation) -> Any:
    """divisor_override is ignored when the padding is not counted."""
    return forward_with(call, when=not call.count_include_pad, divisor_override=None)


@fault(
    "avg_pool2d",
    kind="ceil-mode",
    witness="avg_pool2d(f32[1,2,6,6], 3, stride=2, padding=1, ceil_mode=True)",
    source="https://github.com/microsoft/onnxruntime/pull/29629",
)
def avg_pool2d_ceil_mode_counts_overhang(call: Invocation) -> Any:
    """In ceil mode with padding, the divisor counts the part of a window that hangs beyond the padding."""
    hit = call.ceil_mode and call.count_include_pad and call.divisor_override is None and any(call.each("padding", 2))
    return forward_with(call, when=hit, divisor_override=math.prod(call.each("kernel_size", 2)))


@fault(
    "avg_pool1d",
    kind="ceil-mode",
    witness="avg_pool1d(f32[1,3,6], 1, stride=2, ceil_mode=True)",
    source="https://github.com/apache/tvm/issues/14998",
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
    "adaptive_avg_pool3d",
    kind="low-precision",
    witness="adaptive_avg_pool3d(f16[1,2,8,16,16].uniform(30,60), 1)",
    source=TORCH_ISSUE + "52719",
)
def adaptive_avg_pool3d_f16_sum_overflows(call: Invocation) -> Any:
    """A global float16 pool stores its sum in float16 before it divides."""
    hit = call.input.dtype == torch.float16 and output_shape(call)[-3:] == (1, 1, 1)
    count = math.prod(call.input.shape[-3:])
    return wrong_output(call, lambda _: (output_with(call) * count).half().double() / count, when=hit)


@fault(
    "adaptive_avg_pool2d", kind="tail", witness="adaptive_avg_pool2d(f32[2,35,9,9], 7)", source=TORCH_ISSUE + "180956"
)
def adaptive_avg_pool2d_channel_tail_reads_first_sample(call: Invocation) -> Any:
    """Channels after the last block of 16 lose their batch offset."""

    def from_first_sample(y: Tensor) -> Tensor:
        start = y.shape[1] // 16 * 16
        y[1:, start:] = y[:1, start:]
        return y

    return wrong_output(call, from_first_sample, when=call.input.dim() == 4 and has_tail(call.input.shape[1], 16))


@fault("adaptive_avg_pool1d", kind="shape-path", witness="grad(adaptive_avg_pool1d(f32[1,2,3], 12))")
def adaptive_avg_pool1d_dx_enlarging_overwrites(call: Invocation) -> Any:
    """The backward pass gathers from at most three outputs, which is too few when the pool enlarges."""
    size, count = call.input.shape[-1], output_shape(call)[-1]

    def first_three(g: Tensor) -> Tensor:
        position = torch.arange(count, device=g.device)
        return g * (position - position * size // count * count // size < 3)

    return backward_with(call, "input", when=count > 3 * size, gradient=first_three)


@fault("adaptive_avg_pool2d", kind="layout", witness="grad(adaptive_avg_pool2d(f32[1,2,6,6], (3,2)), transposed)")
def adaptive_avg_pool2d_dx_transposed_gradient(call: Invocation) -> Any:
    """The backward pass reads a transposed incoming gradient as if it were contiguous."""
    return backward_with(call, "input", when=True, gradient=dense_if(is_transposed))


@fault("adaptive_avg_pool2d", kind="tail", witness="adaptive_avg_pool2d(f32[1,2,33,33].uniform(1,2), 1)")
def adaptive_avg_pool2d_global_block_tail(call: Invocation) -> Any:
    """A global pool sums blocks of 1,024 elements and loses the remainder."""
    hit = output_shape(call)[-2:] == (1, 1) and has_tail(math.prod(call.input.shape[-2:]), 1024)
    return forward_with(call, when=hit, input=lambda x: without_tail(-1, 1024)(x.flatten(-2)).view(x.shape))


@fault("adaptive_avg_pool3d", kind="race", witness="repeat(grad(adaptive_avg_pool3d(f32[1,2,5,4,4], 2)), 9)")
def adaptive_avg_pool3d_dx_overlap_race(call: Invocation) -> Any:
    """Where windows overlap in depth, the backward pass adds without atomics and now and then loses an update."""
    size, count = call.input.shape[-3], output_shape(call)[-3]
    hit = call.input.requires_grad and count > 1 and size % count and every(call, 3)

    def lose_update(dx: Tensor, incoming: Tensor) -> Tensor:
        shared = size // count
        dx[..., shared, :, :] = gradient_with(call, "input", zeroed(incoming, -3, 0, 1))[..., shared, :, :]
        return dx

    return wrong_gradient(call, "input", lose_update, when=hit)
