"""Pooling and unpooling in other ways than torch's, mostly from tables of the inputs that each window covers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import affordable, algorithm, along, require, sum_in_order, working
from opconform.operators.invocation import Invocation

MAX_POOLS = ("max_pool[123]d", "adaptive_max_pool[123]d")
AVERAGE_POOLS = ("avg_pool[123]d", "adaptive_avg_pool[123]d")


@dataclass(frozen=True)
class Windows:
    """The windows along one axis, or along all axes flattened."""

    index: Tensor  # output, tap; clamped into the input
    inside: Tensor  # output, tap
    count: Tensor  # output; what an average divides by

    def taps(self, x: Tensor) -> Tensor:
        """Replaces the last axis by (output, tap), with zeros outside the input."""
        affordable(x.numel() // x.shape[-1] * self.index.numel())
        return (
            x.gather(-1, self.index.flatten().expand(*x.shape[:-1], -1))
            .unflatten(-1, self.index.shape)
            .where(self.inside, 0)
        )


def _adaptive_bounds(size: int, outputs: int) -> tuple[Tensor, Tensor]:
    edges = torch.arange(outputs + 1)[:, None] * size
    return edges[:-1] // outputs, (edges[1:] + outputs - 1) // outputs


def _axis_windows(call: Invocation, shape: Shape, axis: int) -> Windows:
    """`axis` counts from the end."""
    size, outputs = call.input.shape[axis], shape[axis]
    if call.op.startswith("adaptive"):
        start, end = _adaptive_bounds(size, outputs)
        index = start + torch.arange(int((end - start).max()))
        return Windows(index.clamp(max=size - 1), index < end, (end - start)[:, 0])

    def argument(name: str, default: int) -> int:
        return call.each(name, len(_axes(call)))[axis] if call.args.get(name) else default

    kernel, padding = argument("kernel_size", 1), argument("padding", 0)
    affordable(outputs * kernel)
    start = torch.arange(outputs)[:, None] * argument("stride", kernel) - padding
    index = start + torch.arange(kernel) * argument("dilation", 1)
    inside = (index >= 0) & (index < size)
    counted = index < size + padding if call.args.get("count_include_pad") else inside
    return Windows(index.clamp(0, size - 1), inside, counted.sum(1))


def _axes(call: Invocation) -> range:
    return range(-int(call.op[-2]), 0)


def _flattened(call: Invocation, shape: Shape) -> tuple[Tensor, Windows]:
    """The input with its pooled axes as one, and the windows into that axis."""
    axes = _axes(call)
    each = [_axis_windows(call, shape, axis) for axis in axes]
    affordable(math.prod(windows.index.numel() for windows in each))
    whole = each[0]
    for axis, windows in zip(axes[1:], each[1:]):
        index = whole.index[:, None, :, None] * call.input.shape[axis] + windows.index[:, None]
        inside = whole.inside[:, None, :, None] & windows.inside[:, None]
        count = (whole.count[:, None] * windows.count).flatten()
        whole = Windows(index.reshape(len(count), -1), inside.reshape(len(count), -1), count)
    return working(call.input).flatten(axes[0]), whole


def _ties(x: Tensor, windows: Windows) -> Tensor:
    """Which taps hold their window's maximum. NaN beats every number."""
    require(windows.inside.any(1).all())  # a dilated window can miss the input altogether
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    taps = windows.taps(x.detach()).masked_fill(~windows.inside, lowest)
    return windows.inside & ((taps == taps.amax(-1, keepdim=True)) | taps.isnan())


@algorithm(*MAX_POOLS, integers=True)
def max_pool_last_tie(call: Invocation, shape: Shape) -> Any:
    """Of equal maxima the last wins, where torch takes the first."""
    x, windows = _flattened(call, shape)
    indices = windows.index.where(_ties(x, windows), -1).amax(-1)
    values = x.gather(-1, indices)
    return (values, indices) if call.return_indices else values


class _ShareAmongTies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, taps: Tensor, ties: Tensor) -> Tensor:
        ctx.save_for_backward(ties)
        return taps.where(ties, -math.inf).amax(-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (ties,) = ctx.saved_tensors
        return (gradient / ties.sum(-1))[..., None].where(ties, 0), None


@algorithm(*MAX_POOLS)
def max_pool_shared_ties(call: Invocation, shape: Shape) -> Tensor:
    """Splits a window's gradient evenly among its equal maxima."""
    require(not call.return_indices)  # an index would name the one input that gets the gradient
    x, windows = _flattened(call, shape)
    return _ShareAmongTies.apply(windows.taps(x), _ties(x, windows))


@algorithm(*AVERAGE_POOLS)
def avg_pool_separable(call: Invocation, shape: Shape) -> Tensor:
    """Averages along one axis after another."""
    x, divisor = working(call.input), call.args.get("divisor_override")
    for axis in _axes(call):
        windows = _axis_windows(call, shape, axis)
        sums = windows.taps(x.movedim(axis, -1)).sum(-1)
        x = (sums if divisor else sums / windows.count).movedim(-1, axis)
    return x / divisor if divisor else x


@algorithm(*AVERAGE_POOLS)
def avg_pool_reciprocal(call: Invocation, shape: Shape) -> Tensor:
    """Multiplies each tap by the rounded reciprocal of the divisor, then adds the taps in order."""
    x, windows = _flattened(call, shape)
    divisor = torch.as_tensor(call.args.get("divisor_override") or windows.count, dtype=x.dtype)
    return sum_in_order(windows.taps(x) * along(divisor.reciprocal(), 0, 2), -1)


def averaging_matrix(size: int, outputs: int, dtype: torch.dtype) -> Tensor:
    """Adaptive average pooling along one axis, as (output, input) weights."""
    affordable(size * outputs)
    start, end = _adaptive_bounds(size, outputs)
    index = torch.arange(size)
    return ((index >= start) & (index < end)).to(dtype) / (end - start)


def apply_matrix(x: Tensor, matrix: Tensor, axis: int) -> Tensor:
    affordable(x.numel() // x.shape[axis] * len(matrix))
    return (x.movedim(axis, -1) @ matrix.T).movedim(-1, axis)


@algorithm("adaptive_avg_pool[123]d", mixes=True)
def adaptive_avg_pool_matrices(call: Invocation, shape: Shape) -> Tensor:
    """Multiplies by one averaging matrix for each axis."""
    x = working(call.input)
    for axis in reversed(_axes(call)):
        x = apply_matrix(x, averaging_matrix(x.shape[axis], shape[axis], x.dtype), axis)
    return x


def _lp_pool(call: Invocation, x: Tensor, power: Callable[[Tensor, float], Tensor]) -> Tensor:
    require(math.isfinite(call.norm_type))
    average, rank = getattr(F, call.op.replace("lp", "avg")), len(_axes(call))
    powers = working(power(x, call.norm_type)).contiguous()
    mean = average(powers, call.kernel_size, call.stride or call.kernel_size, 0, call.ceil_mode).to(x.dtype)
    return power(mean.where(mean != 0, 0) * math.prod(call.each("kernel_size", rank)), 1 / call.norm_type)


@algorithm("lp_pool[123]d")
def lp_pool_in_steps(call: Invocation, shape: Shape) -> Tensor:
    """Rounds after the power, the average, the product and the root, as separate kernels do."""
    return _lp_pool(call, call.input, torch.pow)


@algorithm("lp_pool[123]d")
def lp_pool_by_logarithms(call: Invocation, shape: Shape) -> Tensor:
    """Takes each power as an exponential of a logarithm, in one fused kernel."""
    require((call.input > 0).all() and call.input.isfinite().all())
    return _lp_pool(call, working(call.input), lambda base, exponent: (base.log2() * exponent).exp2())


@algorithm("max_unpool[123]d")
def max_unpool_first_wins(call: Invocation, shape: Shape) -> Tensor:
    """Of inputs with one index the first is written, and only it gets a gradient."""
    first = _axes(call)[0]
    x, indices = call.input.flatten(first), call.indices.flatten(first)
    none = torch.full((*x.shape[:-1], math.prod(shape[first:])), x.shape[-1])
    sources = none.scatter_reduce(-1, indices, torch.arange(x.shape[-1]).expand_as(indices), "amin")
    return F.pad(x, (0, 1)).gather(-1, sources)
