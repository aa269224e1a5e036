"""Convolution as a pointwise product in another basis: Winograd's and Fourier's."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import affordable, algorithm, require
from opconform.operators.conv.alternatives.products import FORWARD, add_bias, insert_zeros, pad_axes, padded
from opconform.operators.invocation import Invocation

Matrix = list[list[float]]


@dataclass(frozen=True)
class Transforms:
    """The matrices B^T, G and A^T of a minimal filtering algorithm with three taps."""

    input: Matrix
    weight: Matrix
    output: Matrix


#: From the points 0, 1, -1 and infinity.
TILE_OF_2 = Transforms(
    [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
    [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
    [[1, 1, 1, 0], [0, 1, -1, -1]],
)

#: From the points 0, 1, -1, 2, -2 and infinity.
TILE_OF_4 = Transforms(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
)


def _transform(tiles: Tensor, matrix: Matrix, rank: int) -> Tensor:
    """Applies `matrix` along each of the last `rank` axes."""
    for _ in range(rank):
        tiles = tiles.movedim(-rank, -1) @ tiles.new_tensor(matrix).T
    return tiles


def _winograd(call: Invocation, shape: Shape, transforms: Transforms) -> Tensor:
    problem = padded(call, shape)
    rank, tile = len(problem.output), len(transforms.output)
    require(set(problem.weight.shape[3:]) == {3} and {*problem.stride, *problem.dilation} == {1})
    tiles = pad_axes(problem.input, [(0, -size % tile) for size in problem.output])
    for axis in range(rank):
        tiles = tiles.unfold(3 + axis, tile + 2, tile)
    affordable(tiles[:, :, 0].numel() * max(problem.weight.shape[1:3]))
    x = _transform(tiles, transforms.input, rank).flatten(3 + rank).flatten(3, 2 + rank)
    weight = _transform(problem.weight, transforms.weight, rank).flatten(3)
    products = torch.einsum("ngcpt,gfct->ngfpt", x, weight)
    y = _transform(products.reshape(*products.shape[:3], *tiles.shape[3:]), transforms.output, rank)
    for axis, size in enumerate(problem.output):
        y = y.movedim(3 + rank, 4 + axis).flatten(3 + axis, 4 + axis).narrow(3 + axis, 0, size)
    return add_bias(call, y)


@algorithm("conv1d", "conv2d", mixes=True)
def conv_winograd_2(call: Invocation, shape: Shape) -> Tensor:
    """Winograd's F(2x2, 3x3), and F(2, 3) in one dimension."""
    return _winograd(call, shape, TILE_OF_2)


@algorithm("conv1d", "conv2d", mixes=True)
def conv_winograd_4(call: Invocation, shape: Shape) -> Tensor:
    """Winograd's F(4x4, 3x3), and F(4, 3) in one dimension."""
    return _winograd(call, shape, TILE_OF_4)


@algorithm(*FORWARD, mixes=True)
def conv_fft(call: Invocation, shape: Shape) -> Tensor:
    """Multiplies spectra, with each axis padded to a power of two. A stride drops outputs afterwards."""
    problem = padded(call, shape)
    lengths = [1 << (size - 1).bit_length() for size in problem.input.shape[3:]]
    batch, (groups, filters, channels) = len(problem.input), problem.weight.shape[:3]
    affordable(math.prod(lengths) * groups * max(batch * channels, batch * filters, filters * channels))
    x = torch.fft.rfftn(problem.input, lengths)
    weight = torch.fft.rfftn(insert_zeros(problem.weight, problem.dilation), lengths)
    y = torch.fft.irfftn(torch.einsum("ngc...,gfc...->ngf...", x, weight.conj()), lengths)
    kept = (slice(0, (size - 1) * stride + 1, stride) for size, stride in zip(problem.output, problem.stride))
    return add_bias(call, y[(..., *kept)])
