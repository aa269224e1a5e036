"""Faulty adaptive average pools."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    backward_with,
    dense_if,
    every,
    forward_with,
    gradient_with,
    has_tail,
    is_transposed,
    output_shape,
    output_with,
    without_tail,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


def _adaptive_windows(size: int, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The start and the length of each output position's window."""
    count = y.shape[axis]
    position = torch.arange(count, device=y.device)
    start = position * size // count
    return start, ((position + 1) * size + count - 1) // count - start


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


@fault(
    "adaptive_avg_pool2d",
    kind="shape-path",
    witness="adaptive_avg_pool2d(f32[1,1,2,191], (2,3))",
    source=GITHUB + "flagos-ai/FlagGems/pull/4924",
)
def adaptive_avg_pool2d_window_loop_stops_at_64(call: Invocation) -> Any:
    """The inner loop adds at most 64 columns of a window."""

    def first_columns(y: Tensor) -> Tensor:
        x = call.input.detach().double()
        start, length = _adaptive_windows(x.shape[-1], y, -1)
        step = torch.arange(64, device=y.device)
        taps = x[..., (start[:, None] + step).clamp(max=x.shape[-1] - 1)]
        return output_with(call, input=taps.masked_fill(step >= length[:, None], 0).sum(-1) / length)

    hit = call.input.is_floating_point() and call.input.dim() > 2 and call.input.shape[-1] > 63 * output_shape(call)[-1]
    return wrong_output(call, first_columns, when=hit)


@fault(
    "adaptive_avg_pool2d",
    kind="shape-path",
    witness="grad(adaptive_avg_pool2d(f32[1,1,5,5], 3))",
    source=GITHUB + "PaddlePaddle/Paddle/pull/74077",
)
def adaptive_avg_pool2d_dx_one_divisor(call: Invocation) -> Any:
    """The backward pass divides by the rounded-up ratio of the sizes, whatever a window's own size."""

    def rescaled(g: Tensor) -> Tensor:
        sizes = [(call.input.shape[axis], axis) for axis in (-2, -1)]
        areas = torch.outer(*(_adaptive_windows(size, g, axis)[1] for size, axis in sizes))
        return g.double() * areas / math.prod(math.ceil(size / g.shape[axis]) for size, axis in sizes)

    uneven = any(count and size % count for size, count in zip(call.input.shape[-2:], output_shape(call)[-2:]))
    return backward_with(call, "input", when=uneven, gradient=rescaled)


@fault(
    "adaptive_avg_pool2d",
    kind="coordinates",
    witness="adaptive_avg_pool2d(f32[1,1,10,10], 3)",
    source=GITHUB + "flagos-ai/FlagGems/issues/4915",
)
def adaptive_avg_pool2d_window_end_floored(call: Invocation) -> Any:
    """The end of each window is rounded down instead of up."""

    def shortened(y: Tensor) -> Tensor:
        x: Tensor = call.input.double()
        for _ in range(2):
            edges = torch.arange(y.shape[-1] + 1, device=y.device) * x.shape[-1] // y.shape[-1]
            sums = F.pad(x.cumsum(-1), (1, 0))[..., edges].diff()
            x, y = (sums / edges.diff().clamp(min=1)).mT, y.mT
        return x

    uneven = any(count and size % count for size, count in zip(call.input.shape[-2:], output_shape(call)[-2:]))
    return wrong_output(call, shortened, when=call.input.dim() == 4 and uneven)
