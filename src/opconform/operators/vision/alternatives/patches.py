"""`unfold` and `fold` by strided slices and by a table of positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, working
from opconform.operators.invocation import Invocation
from opconform.operators.vision.patches_spec import window_counts


class _Patches:
    """Where the windows lie in the padded image."""

    def __init__(self, call: Invocation, shape: Shape) -> None:
        self.call, self.padding = call, call.each("padding", 2)
        self.image = shape[-2:] if call.op == "fold" else tuple(call.input.shape[-2:])
        self.padded = tuple(size + 2 * amount for size, amount in zip(self.image, self.padding))
        self.counts = window_counts(call.args, self.image) or ()

    def taps(self) -> Iterator[tuple[Any, ...]]:
        """For each place in the kernel, the pixels that it meets."""
        kernel, strides, dilations = (self.call.each(name, 2) for name in ("kernel_size", "stride", "dilation"))
        for tap in itertools.product(*map(range, kernel)):
            axes = zip(tap, dilations, strides, self.counts)
            yield ..., *(slice(at * gap, at * gap + (count - 1) * step + 1, step) for at, gap, step, count in axes)

    def pad(self, image: Tensor) -> Tensor:
        return F.pad(image, (self.padding[1],) * 2 + (self.padding[0],) * 2)

    def crop(self, padded: Tensor) -> Tensor:
        return padded.narrow(-2, self.padding[0], self.image[0]).narrow(-1, self.padding[1], self.image[1])


@algorithm("unfold", "fold")
def patches_by_slices(call: Invocation, shape: Shape) -> Tensor:
    """Copies or adds one strided slice of the padded image for each place in the kernel."""
    patches, x = _Patches(call, shape), working(call.input)
    if call.op == "unfold":
        padded = patches.pad(x)
        return torch.stack([padded[tap] for tap in patches.taps()], -3)
    image = x.new_zeros(*shape[:-2], *patches.padded)
    for tap, values in zip(patches.taps(), x.reshape(*shape[:-2], -1, *patches.counts).unbind(-3)):
        image[tap] += values
    return patches.crop(image)


@algorithm("unfold", "fold")
def patches_by_positions(call: Invocation, shape: Shape) -> Tensor:
    """Gathers or scatters through a table of positions. The scatter adds the last window first."""
    patches, x = _Patches(call, shape), working(call.input)
    pixels = torch.arange(math.prod(patches.padded)).view(patches.padded)
    table = torch.cat([pixels[tap].flatten() for tap in patches.taps()])
    if call.op == "unfold":
        return patches.pad(x).flatten(-2).index_select(-1, table)
    blank, values = x.new_zeros(*shape[:-2], pixels.numel()), x.reshape(*shape[:-2], -1)
    return patches.crop(blank.index_add(-1, table.flip(0), values.flip(-1)).unflatten(-1, patches.padded))
