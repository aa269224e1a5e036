"""Ways to normalise an input of shape (batch, group, channel, position), with parameters that broadcast over it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.algorithms import repeat_in_order, sum_in_order

GROUP = (2, 3)


def _two_pass_moments(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal of the standard deviation."""
    mean = x.mean(GROUP, keepdim=True)
    return mean, ((x - mean).square().mean(GROUP, keepdim=True) + eps).rsqrt()


def welford_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    mean = x.flatten(2)
    count, squares = x.new_ones(mean.shape[-1]), torch.zeros_like(mean)
    while len(count) > 1:
        cuts = [len(count) // 2, len(count) // 2, len(count) % 2]
        counts, means, sums = (state.split(cuts, -1) for state in (count, mean, squares))
        total, delta = counts[0] + counts[1], means[1] - means[0]
        step = delta * (counts[1] / total)
        count = torch.cat([total, counts[2]])
        mean = torch.cat([means[0] + step, means[2]], -1)
        squares = torch.cat([sums[0] + sums[1] + delta * step * counts[0], sums[2]], -1)
    return mean[..., None], (squares / count)[..., None]


def welford(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    mean, variance = welford_moments(x)
    return (x - mean) * (variance + eps).rsqrt() * weight + bias


def fused(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    mean, scale = _two_pass_moments(x, eps)
    slope = weight * scale
    return x * slope + (bias - mean * slope)


def sequential(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    values = x.flatten(2)
    count = values.shape[2]
    centred = values - repeat_in_order(sum_in_order(values, 2) / count, 2, count)
    deviation = (sum_in_order(centred * centred, 2) / count + eps).sqrt()
    return (centred / repeat_in_order(deviation, 2, count)).reshape(x.shape) * weight + bias


class FromChannelSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        mean, scale = _two_pass_moments(x, eps)
        ctx.save_for_backward(x, weight, mean, scale)
        ctx.eps = eps
        return (x - mean) * (scale * weight) + bias

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, weight, mean, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative must see that the moments depend on x
            mean, scale = _two_pass_moments(x, ctx.eps)
        count = x.shape[2] * x.shape[3]
        ds, db = (gradient * x).sum(3, keepdim=True), gradient.sum(3, keepdim=True)
        group_ds, group_db = (ds * weight).sum(2, keepdim=True), (db * weight).sum(2, keepdim=True)
        slope = (group_db * mean - group_ds) * scale * scale * scale / count
        offset = -slope * mean - group_db * scale / count
        return gradient * (weight * scale) + x * slope + offset, ((ds - db * mean) * scale).sum(0), db.sum(0), None
