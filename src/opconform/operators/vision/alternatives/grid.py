"""Sampling grids by elementwise arithmetic and gathers."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import affordable, algorithm, along, is_moderate, require, working
from opconform.operators.invocation import Invocation
from opconform.operators.vision.alternatives.resize import cubic


def _into_image(call: Invocation, coordinate: Tensor, size: int) -> Tensor:
    """Applies the padding mode. On the border itself the gradient is zero, as in torch."""
    if call.padding_mode == "zeros":
        return coordinate
    if call.padding_mode == "reflection" and size > 1:
        low, span = (0.0, size - 1) if call.align_corners else (-0.5, size)
        phase = (coordinate - low).abs().fmod(2 * span)
        coordinate = torch.where(phase < span, phase, 2 * span - phase) + low
    return coordinate.where((coordinate > 0) & (coordinate < size - 1), coordinate.detach().clamp(0, size - 1))


def _taps(call: Invocation, grid: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The position and the weight of each tap along one axis."""
    coordinate = grid * ((size - 1 if call.align_corners else size) / 2) + (size - 1) / 2
    if call.mode != "bicubic":
        coordinate = _into_image(call, coordinate, size)
    if call.mode == "nearest":
        return [(coordinate.detach().round(), torch.ones_like(coordinate))]
    left = coordinate.detach().floor()
    t = coordinate - left
    if call.mode == "bilinear":
        return [(left, 1 - t), (left + 1, t)]
    distances = enumerate((1 + t, t, 1 - t, 2 - t), -1)
    return [(_into_image(call, left + offset, size), cubic(distance)) for offset, distance in distances]


class _ConstantIn(torch.autograd.Function):
    """The first argument, with a gradient of zeros for the second."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(grid)
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.zeros_like(ctx.saved_tensors[0])


@algorithm("grid_sample")
def grid_sample_gather(call: Invocation, shape: Shape) -> Tensor:
    """Gathers one corner at a time, at the coordinates grid * half the size + the centre."""
    require(is_moderate(call.grid))
    x, grid, sizes = working(call.input).flatten(2), working(call.grid).flatten(1, -2)[:, None], call.input.shape[2:]
    axes = [_taps(call, values, size) for values, size in zip(reversed(grid.unbind(-1)), sizes)]
    affordable(math.prod(shape) * math.prod(map(len, axes)))
    terms = []
    for corner in itertools.product(*axes):
        index, inside, weight = torch.tensor(0), torch.tensor(True), x.new_ones(())
        for (position, share), size in zip(corner, sizes):
            index = index * size + position.clamp(0, size - 1).long()
            inside, weight = inside & (position >= 0) & (position < size), weight * share
        terms.append(x.gather(2, index.expand(-1, x.shape[1], -1)).where(inside, 0) * weight)
    return _ConstantIn.apply(terms[0], grid) if call.mode == "nearest" else sum(terms[1:], terms[0])


@algorithm("affine_grid")
def affine_grid_elementwise(call: Invocation, shape: Shape) -> Tensor:
    """Adds each axis's contribution to the translation, with no base grid and no matrix product."""
    sizes = shape[1:-1]
    rank = len(sizes)
    *columns, grid = working(call.theta).reshape(shape[0], *[1] * rank, rank, rank + 1).unbind(-1)
    for axis, (size, column) in enumerate(zip(sizes, reversed(columns))):
        steps = torch.arange(1 - size, size, 2, dtype=grid.dtype)
        grid = grid + column * along(steps / (max(size - 1, 1) if call.align_corners else size), axis, rank + 1)
    return grid
