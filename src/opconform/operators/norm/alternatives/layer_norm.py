"""Layer norm, with several ways to the moments and to the gradients."""

from __future__ import annotations

import math

from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, working
from opconform.operators.invocation import Invocation
from opconform.operators.norm.alternatives.moments import FromChannelSums, fused, sequential, welford


def _operands(call: Invocation) -> tuple[Tensor, Tensor, Tensor]:
    """The input as one group for each row, with a channel for each feature."""
    features = math.prod(call.normalized_shape)
    x = working(call.input).reshape(-1, 1, features, 1)
    weight = x.new_ones(features) if call.weight is None else working(call.weight)
    bias = x.new_zeros(features) if call.bias is None else working(call.bias)
    return x, weight.reshape(1, -1, 1), bias.reshape(1, -1, 1)


@algorithm("layer_norm")
def layer_norm_welford(call: Invocation, shape: Shape) -> Tensor:
    """Merges counts, means and squared deviations in a tree, by Chan's form of Welford's update."""
    return welford(*_operands(call), call.eps)


@algorithm("layer_norm")
def layer_norm_fused(call: Invocation, shape: Shape) -> Tensor:
    """Folds the moments, the weight and the bias into one x * a + b for each feature."""
    return fused(*_operands(call), call.eps)


@algorithm("layer_norm")
def layer_norm_sequential(call: Invocation, shape: Shape) -> Tensor:
    """Two passes, each with one accumulator that takes one element after another."""
    return sequential(*_operands(call), call.eps)


@algorithm("layer_norm")
def layer_norm_row_sums(call: Invocation, shape: Shape) -> Tensor:
    """An explicit backward from the row's sums of gradient times input, and of the gradient."""
    return FromChannelSums.apply(*_operands(call), call.eps)
