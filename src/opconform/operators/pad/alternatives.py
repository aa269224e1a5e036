"""Padding by gathering."""

from __future__ import annotations

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, along, require, working
from opconform.operators.invocation import Invocation
from opconform.operators.invoke import torch_function


def _source(mode: str, place: Tensor, size: int, before: int, after: int) -> Tensor:
    """The input index that each place, counted from the input's start, takes its value from."""
    if mode == "reflect":
        return size - 1 - (size - 1 - place.abs()).abs()
    if mode == "circular":  # wraps around what negative pads leave
        start = max(-before, 0)
        kept = size - start - max(-after, 0)
        require(kept >= max(before, after, 1))
        return (place - start) % kept + start
    return place.clamp(0, size - 1)


@algorithm("pad", "constant_pad_nd", integers=True)
def pad_gather(call: Invocation, shape: Shape) -> Tensor:
    """Computes for each output the index of its input, one axis after another."""
    x, mode = working(call.input), call.args.get("mode", "constant")
    for count, (before, after) in enumerate(zip(call.pad[::2], call.pad[1::2]), 1):
        axis, size = x.dim() - count, x.shape[-count]
        place = torch.arange(-before, size + after)
        x = x.index_select(axis, _source(mode, place, size, before, after))
        if mode == "constant" and max(before, after) > 0:
            # Each operator has its own rules for converting the value, and for refusing it.
            fill = torch_function(call.op, call.args)(call.input.new_empty(0), (1, 0), value=call.value)
            x = x.where(along((place >= 0) & (place < size), axis, x.dim()), working(fill))
    return x
