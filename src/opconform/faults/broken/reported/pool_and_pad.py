"""Reported faults in pooling and padding."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.faults.broken.reported import GITHUB, spelled_out
from opconform.faults.broken.tricks import (
    TORCH_ISSUE,
    TORCH_PULL,
    backward_with,
    is_channels_last,
    output_shape,
    output_with,
    wrong_output,
    zeroed,
)
from opconform.faults.library import Invocation, fault


def _windows(call: Invocation, rank: int) -> list[tuple[int, int, int]]:
    """Kernel, stride and padding along each axis."""
    names = ("kernel_size", "stride" if call.stride else "kernel_size", "padding")
    return list(zip(*(spelled_out(call, name, rank) for name in names)))


def _starts(y: Tensor, axis: int, stride: int, padding: int) -> Tensor:
    """Where the window of each output position starts."""
    return torch.arange(y.shape[axis], device=y.device) * stride - padding


def _adaptive_windows(size: int, y: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The start and the length of each output position's window."""
    count = y.shape[axis]
    position = torch.arange(count, device=y.device)
    start = position * size // count
    return start, ((position + 1) * size + count - 1) // count - start


@fault(
    "max_pool?d",
    kind="parameters",
    witness="max_pool1d(f32[1,4,9], 2, 1, 1, 2)",
    source=GITHUB + "microsoft/onnxruntime/issues/29637",
)
def max_pool_dilated_window_start_clamped(call: Invocation) -> Any:
    """A dilated window that starts in the padding is moved to position 0, so that its taps fall out of step."""
    rank = int(call.op[-2])
    axes = list(zip(range(-rank, 0), _windows(call, rank), spelled_out(call, "dilation", rank)))

    def from_clamped_starts(y: Tensor) -> Tensor:
        x: Tensor = call.input.detach()
        for axis, (kernel, stride, padding), dilation in axes:
            start = _starts(y, axis, stride, padding)[:, None]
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
    down, across = spelled_out(call, "dilation", 2)

    def within_reach(g: Tensor) -> Tensor:
        kernel, stride, padding = _windows(call, 2)[1]
        column = call.wide(input=call.input.detach(), return_indices=True)[1] % call.input.shape[-1]
        return g.masked_fill(column - _starts(g, -1, stride, padding) > (kernel - 1) * down, 0)

    return backward_with(call, "input", when=across > down, gradient=within_reach)


@fault("max_pool2d", kind="size-16bit", witness="grad(max_pool2d(f32[1,65540,2,2], 2))", source=TORCH_PULL + "38953")
def max_pool2d_dx_second_grid_pass_misplaced(call: Invocation) -> Any:
    """The channels-first backward kernel loses its place beyond 65,535 samples or channels."""
    limit = 2**16 - 1
    hit = max(call.input.shape[:-2], default=0) > limit and not is_channels_last(call.input)
    return backward_with(call, "input", when=hit, gradient=lambda g: zeroed(zeroed(g, 0, limit), -3, limit))


@fault(
    "avg_pool2d",
    kind="parameters",
    witness="avg_pool2d(f32[1,1,6,6], (3,2), 1, (1,0), count_include_pad=False)",
    source=GITHUB + "llvm/torch-mlir/pull/4144",
)
def avg_pool2d_clamped_divisor_axes_reversed(call: Invocation) -> Any:
    """The divisor that leaves out the padding takes each axis's kernel, stride and padding from the other axis."""
    windows = _windows(call, 2)

    def divisor(y: Tensor, order: list[tuple[int, int, int]]) -> Tensor:
        counts = []
        for axis, (kernel, stride, padding) in zip((-2, -1), order):
            start = _starts(y, axis, stride, padding)
            counts.append(((start + kernel).clamp(max=call.input.shape[axis]) - start.clamp(min=0)).clamp(min=1))
        return torch.outer(*counts)

    clamped = not call.count_include_pad and call.divisor_override is None and any(pad for _, _, pad in windows)
    hit = clamped and windows[0] != windows[1] and call.input.is_floating_point()
    return wrong_output(call, lambda y: output_with(call) * divisor(y, windows) / divisor(y, windows[::-1]), when=hit)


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
    "pad",
    kind="shape-path",
    witness="pad(f32[1,3,4], (0,0,1,0), mode='reflect')",
    source=GITHUB + "microsoft/onnxruntime/issues/6442",
)
def pad_reflect_merges_unpadded_last_axis(call: Invocation) -> Any:
    """An unpadded last axis is merged with the one before, so that reflected rows run backwards."""

    def merged(y: Tensor) -> Tensor:
        (top, bottom), (height, width) = call.pad[2:4], call.input.shape[-2:]
        place, last = torch.arange(-top * width, (height + bottom) * width, device=y.device).abs(), height * width - 1
        return y.narrow(-2, top, height).flatten(-2)[..., last - (last - place).abs()].reshape(y.shape)

    rows_only = len(call.pad) >= 4 and not any(call.pad[:2]) and min(call.pad[2:4]) >= 0 and any(call.pad[2:4])
    return wrong_output(call, merged, when=call.mode == "reflect" and rows_only)


@fault("pad", kind="degenerate", witness="pad(f32[1,1,5,5], (1,0,0,0), mode='circular')", source=TORCH_ISSUE + "24504")
def pad_circular_start_dropped_without_end(call: Invocation) -> Any:
    """Circular padding leaves an axis unpadded if the amount at its end is 0."""
    sides = enumerate(zip(call.pad[::2], call.pad[1::2]))
    dropped = [(-1 - position, before) for position, (before, after) in sides if before > 0 and after == 0]

    def unpadded(y: Tensor) -> Tensor:
        for axis, before in dropped:
            y = y.narrow(axis, before, y.shape[axis] - before)
        return y

    return wrong_output(call, unpadded, when=call.mode == "circular" and dropped)


@fault(
    "pad",
    kind="shape-path",
    witness="grad(pad(f32[1,1,4,3], (1,1,1,1), mode='reflect'))",
    source=GITHUB + "intel/torch-xpu-ops/pull/2901",
)
def pad_reflect_dx_shared_column_gets_one_corner(call: Invocation) -> Any:
    """In two dimensions, a column mirrored on both sides gets the gradient of the left corners only."""

    def without_right_corners(g: Tensor) -> Tensor:
        left, _, top, _ = call.pad
        height, width = call.input.shape[-2:]
        row, column = _starts(g, -2, 1, top)[:, None], _starts(g, -1, 1, left)
        mirrored = 2 * (width - 1) - column
        return g.masked_fill(
            ((row < 0) | (row >= height)) & (column >= width) & (mirrored >= 1) & (mirrored <= left), 0
        )

    planar = call.mode == "reflect" and len(call.pad) == 4 and min(call.pad) >= 0
    hit = planar and sum(call.pad[:2]) >= call.input.shape[-1] - 1
    return backward_with(call, "input", when=hit, gradient=without_right_corners)
