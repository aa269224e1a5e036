"""Group norm, with several ways to the moments and to the gradients."""

from __future__ import annotations

from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, working
from opconform.operators.invocation import Invocation
from opconform.operators.norm.alternatives.moments import FromChannelSums, fused, sequential, welford


def _operands(call: Invocation) -> tuple[Tensor, Tensor, Tensor]:
    """The input as (batch, group, channel, position), and a weight and a bias that broadcast over it."""
    batch, channels = call.input.shape[:2]
    x = working(call.input).reshape(batch, call.num_groups, channels // call.num_groups, -1)
    weight = x.new_ones(channels) if call.weight is None else working(call.weight)
    bias = x.new_zeros(channels) if call.bias is None else working(call.bias)
    return x, weight.reshape(call.num_groups, -1, 1), bias.reshape(call.num_groups, -1, 1)


@algorithm("group_norm")
def group_norm_welford(call: Invocation, shape: Shape) -> Tensor:
    """Merges counts, means and squared deviations in a tree, by Chan's form of Welford's update."""
    return welford(*_operands(call), call.eps)


@algorithm("group_norm")
def group_norm_fused(call: Invocation, shape: Shape) -> Tensor:
    """Folds the moments, the weight and the bias into one x * a + b for each channel."""
    return fused(*_operands(call), call.eps)


@algorithm("group_norm")
def group_norm_sequential(call: Invocation, shape: Shape) -> Tensor:
    """Two passes, each with one accumulator that takes one element after another."""
    return sequential(*_operands(call), call.eps)


@algorithm("group_norm")
def group_norm_channel_sums(call: Invocation, shape: Shape) -> Tensor:
    """An explicit backward from two sums for each channel: ds of gradient times input, and db of the gradient."""
    return FromChannelSums.apply(*_operands(call), call.eps)
