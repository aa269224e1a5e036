"""Correct losses that take another way than torch does."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, require, sum_in_order, working
from opconform.operators.invocation import Invocation
from opconform.operators.loss.class_terms import by_class
from opconform.operators.loss.declared import has_probabilities, reduction_of

LOG2_E = 1 / math.log(2)


def _reduced(call: Invocation, losses: Tensor, divisor: Tensor | int, *, in_order: bool) -> Tensor:
    """Either one accumulator adds the losses and is then divided, or each is scaled before a tree adds them."""
    reduction = reduction_of(call.args)
    if reduction == "none":
        return losses
    divisor = divisor if reduction == "mean" else 1
    require(divisor != 0)
    return sum_in_order(losses.reshape(-1), 0) / divisor if in_order else (losses * (1 / divisor)).sum()


def _classes(call: Invocation) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The input as (batch, class, position), each class's weight, and each sample's class and whether it counts."""
    x = by_class(working(call.input))
    weight = x.new_ones(x.shape[1]) if call.weight is None else working(call.weight)
    target = call.target.long().reshape(len(x), 1, -1)
    counted = target != call.ignore_index
    return x, weight, target * counted, counted


@algorithm("nll_loss")
def nll_loss_sequential(call: Invocation, shape: Shape) -> Tensor:
    """One accumulator for the losses, and one for their weights."""
    x, weight, chosen, counted = _classes(call)
    weights = weight[chosen] * counted
    losses = -x.gather(1, chosen).where(counted, 0) * weights
    return _reduced(call, losses, sum_in_order(weights.reshape(-1), 0), in_order=True)


class _OnlineLogSumExp(torch.autograd.Function):
    """Along the classes, tile by tile, with exp2. The backward pass subtracts the rounded result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        top, total = torch.full_like(x[:, :1], -math.inf), torch.zeros_like(x[:, :1])
        for tile in x.split(max(x.shape[1] // 7, 4), 1):
            new = top.maximum(tile.amax(1, keepdim=True))
            shift = new.masked_fill(new == -math.inf, 0)
            total = total * ((top - shift) * LOG2_E).exp2() + sum_in_order(((tile - shift) * LOG2_E).exp2(), 1)
            top = new
        result = top + total.log()
        ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        x, result = ctx.saved_tensors
        return gradient * ((x - result) * LOG2_E).exp2()


@algorithm("cross_entropy")
def cross_entropy_online(call: Invocation, shape: Shape) -> Tensor:
    """One fused kernel with an online softmax, which takes each loss from the log-sum-exp."""
    smoothing = max(call.label_smoothing, 0)
    if has_probabilities(call.args):
        x = by_class(working(call.input))
        require(x.isfinite().all())
        q = by_class(working(call.target)) * (1 - smoothing) + smoothing / x.shape[1]
        q = q if call.weight is None else q * working(call.weight)[:, None]
        losses = _OnlineLogSumExp.apply(x) * q.sum(1, keepdim=True) - (q * x).sum(1, keepdim=True)
        return _reduced(call, losses, losses.numel(), in_order=False)
    x, weight, chosen, counted = _classes(call)
    x = x.where(counted, 0)
    normaliser, weights = _OnlineLogSumExp.apply(x), weight[chosen] * counted
    losses = (normaliser - x.gather(1, chosen)) * weights
    if smoothing:
        spread = normaliser * weight.sum() - (x * weight[:, None]).sum(1, keepdim=True)
        losses = losses * (1 - smoothing) + spread * counted * (smoothing / x.shape[1])
    return _reduced(call, losses, weights.sum(), in_order=False)


class _StoredLogSoftmax(torch.autograd.Function):
    """A kernel of its own, whose backward pass has only the rounded result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        result = working(x).contiguous().log_softmax(1).to(x.dtype)
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (result,) = ctx.saved_tensors
        return (working(gradient) - working(result).exp() * working(gradient).sum(1, keepdim=True)).to(result.dtype)


@algorithm("cross_entropy")
def cross_entropy_in_two_kernels(call: Invocation, shape: Shape) -> Tensor:
    """Stores log_softmax in the input's dtype, and picks the losses from that."""
    require(not has_probabilities(call.args) and not call.label_smoothing)
    _, weight, chosen, counted = _classes(call)
    logs, weights = working(_StoredLogSoftmax.apply(by_class(call.input))), weight[chosen] * counted
    return _reduced(call, -logs.gather(1, chosen).where(counted, 0) * weights, weights.sum(), in_order=True)


def _squared_errors(call: Invocation, *, in_order: bool) -> Tensor:
    difference = working(call.input) - working(call.target)
    if call.weight is None:
        return _reduced(call, difference * difference, difference.numel(), in_order=in_order)
    weight = working(call.weight)
    return _reduced(call, difference * (difference * weight), weight.sum(), in_order=in_order)


@algorithm("mse_loss")
def mse_loss_sequential(call: Invocation, shape: Shape) -> Tensor:
    """One accumulator takes one square after another."""
    return _squared_errors(call, in_order=True)


@algorithm("mse_loss")
def mse_loss_scaled_first(call: Invocation, shape: Shape) -> Tensor:
    """Each square is scaled by the mean's reciprocal before a tree adds them."""
    return _squared_errors(call, in_order=False)


def _weighted(call: Invocation, losses: Tensor, *, in_order: bool) -> Tensor:
    losses = losses if call.weight is None else losses * working(call.weight)
    return _reduced(call, losses, losses.numel(), in_order=in_order)


@algorithm("binary_cross_entropy_with_logits")
def binary_cross_entropy_from_the_maximum(call: Invocation, shape: Shape) -> Tensor:
    """max(x, 0) - x * t + log(1 + exp(-|x|)), with a plain logarithm."""
    x, t = working(call.input), working(call.target)
    require(x.isfinite().all())
    tail = (1 + x.where(x < 0, -x).exp()).log()
    losses = x.where(x >= 0, 0) - x * t + tail
    if call.pos_weight is not None:
        losses = losses + (working(call.pos_weight) - 1) * t * (tail - x.where(x < 0, 0))
    return _weighted(call, losses, in_order=True)


@algorithm("binary_cross_entropy_with_logits")
def binary_cross_entropy_in_two_terms(call: Invocation, shape: Shape) -> Tensor:
    """One log-sigmoid for the positive side and one for the negative, so that nothing cancels."""
    x, t = working(call.input), working(call.target)
    positive = t if call.pos_weight is None else t * working(call.pos_weight)
    return _weighted(call, -(positive * F.logsigmoid(x) + (1 - t) * F.logsigmoid(-x)), in_order=False)
