"""Convolution as a sum of products, in several orders."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import affordable, algorithm, along, repeat_in_order, require, sum_in_order, working
from opconform.operators.invocation import Invocation

FORWARD = ("conv[123]d", "npu_convolution")
TRANSPOSED = "conv_transpose[123]d"


@dataclass(frozen=True)
class Problem:
    """A convolution in working precision, with its groups on an axis of their own."""

    input: Tensor  # batch, group, channel, *sizes
    weight: Tensor  # group, filter, channel, *kernel; transposed: group, channel, filter, *kernel
    stride: Shape
    dilation: Shape
    output: Shape  # the spatial sizes

    @property
    def extents(self) -> list[int]:
        return [gap * (taps - 1) + 1 for taps, gap in zip(self.weight.shape[3:], self.dilation)]


def unpadded(call: Invocation, shape: Shape) -> Problem:
    rank = call.weight.dim() - 2
    x = working(call.input)
    x = x if x.dim() == rank + 2 else x[None]
    weight = working(call.weight).unflatten(0, (call.groups, -1))
    stride, dilation = _each(call, "stride", "dilation")
    return Problem(x.unflatten(1, (call.groups, -1)), weight, stride, dilation, shape[-rank:])


def padded(call: Invocation, shape: Shape) -> Problem:
    problem = unpadded(call, shape)
    if call.padding == "same":
        margins = [((extent - 1) // 2, extent // 2) for extent in problem.extents]
    elif call.padding == "valid":
        margins = []
    else:
        margins = [(amount, amount) for amount in _each(call, "padding")[0]]
    return replace(problem, input=pad_axes(problem.input, margins))


def _each(call: Invocation, *names: str) -> tuple[Shape, ...]:
    return tuple(call.each(name, call.weight.dim() - 2) for name in names)


def pad_axes(x: Tensor, margins: list[tuple[int, int]]) -> Tensor:
    """Zeros before and after each of the last axes. A negative margin crops, even into the other side's zeros."""
    amounts = [amount for pair in reversed(margins) for amount in pair]
    return F.pad(F.pad(x, [max(amount, 0) for amount in amounts]), [min(amount, 0) for amount in amounts])


def insert_zeros(x: Tensor, steps: Shape) -> Tensor:
    sizes = [*x.shape[:3], *((size - 1) * step + 1 for size, step in zip(x.shape[3:], steps))]
    affordable(math.prod(sizes))
    spread = x.new_zeros(sizes)
    spread[tuple(slice(None, None, step) for step in (1, 1, 1, *steps))] = x
    return spread


def add_bias(call: Invocation, y: Tensor) -> Tensor:
    """Takes and returns (batch, group, filter, ...)."""
    return y if call.bias is None else y + working(call.bias).reshape(*y.shape[1:3], *[1] * (y.dim() - 3))


def _columns(problem: Problem) -> Tensor:
    """Each window as a column: (batch, group, channel * taps, position)."""
    x, rank = problem.input, len(problem.output)
    for axis, (extent, stride, gap) in enumerate(zip(problem.extents, problem.stride, problem.dilation)):
        x = x.unfold(3 + axis, extent, stride)
        affordable(x.numel())
        x = x[..., ::gap]
    return x.flatten(3 + rank).flatten(3, 2 + rank).transpose(3, 4).flatten(2, 3)


def _product(problem: Problem) -> Tensor:
    return torch.einsum("gfk,ngkp->ngfp", problem.weight.flatten(2), _columns(problem))


@algorithm(*FORWARD)
def conv_im2col(call: Invocation, shape: Shape) -> Tensor:
    """Copies each window into a column, then multiplies two matrices."""
    return add_bias(call, _product(padded(call, shape)))


@algorithm(*FORWARD)
def conv_split_k(call: Invocation, shape: Shape) -> Tensor:
    """Cuts the reduction into up to seven parts, and adds their results to the bias, last part first."""
    problem = padded(call, shape)
    parts = zip(problem.weight.flatten(2).chunk(7, 2), _columns(problem).chunk(7, 2))
    partial = [torch.einsum("gfk,ngkp->ngfp", weights, columns) for weights, columns in parts]
    return sum(reversed(partial[:-1]), add_bias(call, partial[-1]))


@algorithm(*FORWARD)
def conv_sequential(call: Invocation, shape: Shape) -> Tensor:
    """One accumulator that starts at the bias and takes one product after another, also for the gradients."""
    problem = padded(call, shape)
    columns = _columns(problem).permute(1, 2, 0, 3).flatten(2)[:, None]  # group, 1, term, batch * position
    weight = problem.weight.flatten(2)[..., None]
    groups, filters, points = *weight.shape[:2], columns.shape[3]
    affordable(columns.numel() * filters)
    terms = repeat_in_order(columns, 1, filters) * repeat_in_order(weight, 3, points)
    if call.bias is not None:
        terms = torch.cat([repeat_in_order(working(call.bias).reshape(groups, filters, 1, 1), 3, points), terms], 2)
    return sum_in_order(terms, 2).reshape(groups * filters, len(problem.input), -1).transpose(0, 1)


@algorithm(*FORWARD, TRANSPOSED)
def conv_bias_after_rounding(call: Invocation, shape: Shape) -> Tensor:
    """Stores the convolution in the output's dtype, and adds the bias in a second kernel."""
    y = _scattered(call, shape) if "transpose" in call.op else _product(padded(call, shape))
    stored = y.to(call.input.dtype)
    require(torch.equal(stored.isinf(), y.isinf()))  # the bias might have brought it back into range
    return add_bias(call, working(stored))


@algorithm(TRANSPOSED, mixes=True)
def conv_transpose_zero_insertion(call: Invocation, shape: Shape) -> Tensor:
    """Puts zeros between the inputs, then convolves with the flipped filters at stride 1."""
    problem = unpadded(call, shape)
    rank = len(problem.output)
    sides = zip(problem.extents, *_each(call, "padding", "output_padding"))
    margins = [(extent - 1 - padding, extent - 1 - padding + extra) for extent, padding, extra in sides]
    x = pad_axes(insert_zeros(problem.input, problem.stride), margins)
    weight = problem.weight.transpose(1, 2).flip(list(range(3, 3 + rank)))
    return add_bias(call, _product(replace(problem, input=x, weight=weight, stride=(1,) * rank)))


@algorithm(TRANSPOSED)
def conv_transpose_col2im(call: Invocation, shape: Shape) -> Tensor:
    """Multiplies every input by every tap, then scatters the products into the output one by one."""
    return add_bias(call, _scattered(call, shape))


def _scattered(call: Invocation, shape: Shape) -> Tensor:
    problem = unpadded(call, shape)
    x, weight, rank = problem.input, problem.weight, len(problem.output)
    affordable(x[:, :, 0].numel() * weight[0, 0].numel())
    target, inside = torch.tensor(0), torch.tensor(True)
    for axis, (size, padding) in enumerate(zip(problem.output, _each(call, "padding")[0])):
        starts = along(torch.arange(x.shape[3 + axis]), axis, 2 * rank) * problem.stride[axis] - padding
        place = starts + along(torch.arange(weight.shape[3 + axis]), rank + axis, 2 * rank) * problem.dilation[axis]
        target, inside = target * size + place, inside & (place >= 0) & (place < size)
    products = torch.einsum("ngcp,gcft->ngfpt", x.flatten(3), weight.flatten(3)).flatten(3)
    spare = math.prod(problem.output)  # collects what falls into the padding
    canvas = products.new_zeros(*products.shape[:3], spare + 1)
    return canvas.scatter_add(3, torch.where(inside, target, spare).flatten().expand_as(products), products)[..., :-1]
