"""Pixel shuffles by strided copies, and the channel shuffle by a gather."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, require, working
from opconform.operators.invocation import Invocation

#: A larger factor would take too many slices.
MAX_SHUFFLE_FACTOR = 16


@algorithm("pixel_shuffle", "pixel_unshuffle", integers=True)
def shuffle_slices(call: Invocation, shape: Shape) -> Tensor:
    """Copies one strided slice for each place in a block, into an output that has its channels last."""
    upward = call.op == "pixel_shuffle"
    factor = call.upscale_factor if upward else call.downscale_factor
    require(factor <= MAX_SHUFFLE_FACTOR)
    x = working(call.input)
    y = x.new_empty(*shape[:-3], *shape[-2:], shape[-3]).movedim(-1, -3)
    for row, column in itertools.product(range(factor), repeat=2):
        pixels = (..., slice(row, None, factor), slice(column, None, factor))
        channels = (..., slice(row * factor + column, None, factor * factor), slice(None), slice(None))
        y[pixels if upward else channels] = x[channels if upward else pixels]
    return y


@algorithm("channel_shuffle", integers=True)
def channel_shuffle_gathers(call: Invocation, shape: Shape) -> Tensor:
    """Each output channel works out which input channel it is."""
    channels = torch.arange(shape[1])
    return call.input.index_select(1, channels % call.groups * (shape[1] // call.groups) + channels // call.groups)
