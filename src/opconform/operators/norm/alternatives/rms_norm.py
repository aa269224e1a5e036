"""RMS norm, with several ways to the mean square and to the gradients."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, repeat_in_order, sum_in_order, working
from opconform.operators.invocation import Invocation
from opconform.operators.registry import get_reference


def _operands(call: Invocation) -> tuple[Tensor, Tensor, float]:
    features = math.prod(call.normalized_shape)
    x = working(call.input).reshape(-1, features)
    weight = x.new_ones(features) if call.weight is None else working(call.weight).reshape(-1)
    return x, weight, get_reference(call.op).settled(call.args)["eps"]


@algorithm("rms_norm")
def rms_norm_sequential(call: Invocation, shape: Shape) -> Tensor:
    """One accumulator takes one square after another, and each element is divided by the root."""
    x, weight, eps = _operands(call)
    count = x.shape[1]
    return x / repeat_in_order((sum_in_order(x * x, 1) / count + eps).sqrt(), 1, count) * weight


class _FromRowSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return x * (weight * (x.square().sum(1, keepdim=True) * (1 / x.shape[1]) + eps).rsqrt())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        r, scaled = (x.square().mean(1, keepdim=True) + ctx.eps).rsqrt(), gradient * weight
        dx = r * (scaled - x * ((scaled * x).mean(1, keepdim=True) * r * r))
        return dx, sum((tile.sum(0) for tile in (gradient * (x * r)).split(512)), torch.zeros_like(weight)), None


@algorithm("rms_norm")
def rms_norm_row_sums(call: Invocation, shape: Shape) -> Tensor:
    """Folds the root into the weight. The backward pass is explicit, with a partial sum for each block of rows."""
    return _FromRowSums.apply(*_operands(call))
