"""Batch norm and instance norm, with several ways to the moments, the gradients and the running statistics."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, require, sum_in_order, working
from opconform.operators.invocation import Invocation
from opconform.operators.norm.alternatives.moments import FromChannelSums, fused, sequential, welford, welford_moments

OPS = ("batch_norm", "instance_norm")
#: Gives the mean and the variance of each group of a (batch, group, channel, position) input.
Moments = Callable[[Tensor, float], tuple[Tensor, Tensor]]


def _is_training(call: Invocation) -> bool:
    return bool(call.args.get("training", call.args.get("use_input_stats")))


def _parameters(call: Invocation, x: Tensor) -> tuple[Tensor, Tensor]:
    channels = call.input.shape[1]
    weight = x.new_ones(channels) if call.weight is None else working(call.weight)
    bias = x.new_zeros(channels) if call.bias is None else working(call.bias)
    return weight.reshape(-1, 1, 1), bias.reshape(-1, 1, 1)


def _trained(call: Invocation, normalise: Callable[..., Tensor], moments: Moments) -> Tensor:
    require(_is_training(call))
    batch, channels = call.input.shape[:2]
    x = working(call.input).reshape(batch, channels, 1, -1)
    if call.op == "batch_norm":
        x = x.transpose(0, 1).reshape(1, channels, 1, -1)
    if call.running_mean is not None:
        (mean, variance), count = moments(x.detach(), call.eps), x.shape[3]
        for name, new in (("running_mean", mean), ("running_var", variance * (count / (count - 1)))):
            old, new = working(call.args[name]), new.reshape(-1, channels).mean(0)
            call.updates[name] = old * (1 - call.momentum) + new * call.momentum
    y = normalise(x, *_parameters(call, x), call.eps)
    return y.reshape(channels, batch, -1).transpose(0, 1) if call.op == "batch_norm" else y


def _in_order(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean = sum_in_order(x, 3) / x.shape[3]
    return mean, sum_in_order((x - mean).square(), 3) / x.shape[3]


def _from_saved_root(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, 3, correction=0)
    r = (variance + eps).rsqrt()
    return mean, (1 / (r * r) - eps).clamp(min=0)


@algorithm(*OPS)
def running_norm_welford(call: Invocation, shape: Shape) -> Tensor:
    """Merges counts, means and squared deviations in a tree, by Chan's form of Welford's update."""
    return _trained(call, welford, lambda x, eps: welford_moments(x))


@algorithm(*OPS)
def running_norm_sequential(call: Invocation, shape: Shape) -> Tensor:
    """Two passes, each with one accumulator that takes one element after another."""
    return _trained(call, sequential, _in_order)


@algorithm(*OPS)
def running_norm_channel_sums(call: Invocation, shape: Shape) -> Tensor:
    """An explicit backward from two sums for each channel. The running variance is recovered from the saved root."""
    return _trained(call, FromChannelSums.apply, _from_saved_root)


@algorithm(*OPS)
def running_norm_fused(call: Invocation, shape: Shape) -> Tensor:
    """Folds the statistics, the weight and the bias into one x * a + b for each channel, in evaluation too."""
    if _is_training(call):
        return _trained(call, fused, _from_saved_root)
    x = working(call.input).reshape(*call.input.shape[:2], 1, -1)
    weight, bias = _parameters(call, x)
    slope = weight / (working(call.running_var).reshape(-1, 1, 1) + call.eps).sqrt()
    return x * slope + (bias - working(call.running_mean).reshape(-1, 1, 1) * slope)
