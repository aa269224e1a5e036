"""Attention as fused kernels compute it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import affordable, algorithm, require, sum_in_order, working
from opconform.operators.attention.spec import ATTENTION, scale_of
from opconform.operators.invocation import Invocation

_LOG2_E = math.log2(math.e)
_MOST_TILES = 24


def _for_each_head(call: Invocation, shape: Shape) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The query, key, value and what is added to the scores, in the working precision and with no axis broadcast."""
    *outer, queries, _ = shape
    keys = call.key.shape[-2]
    affordable(math.prod(outer) * max(queries, 16) * keys)
    tensors = [working(each) for each in (call.query, call.key, call.value)]
    if call.enable_gqa:
        tensors = [each.repeat_interleave(outer[-1] // each.shape[-3], -3) for each in tensors]
    query, key, value = (each.expand(*outer, -1, -1) for each in tensors)
    mask = torch.ones(queries, keys, dtype=torch.bool).tril() if call.is_causal else call.attn_mask
    if mask is None or mask.dtype == torch.bool:
        bias = query.new_zeros(()) if mask is None else query.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
    else:
        bias = mask.to(query.dtype)
    return query, key, value, bias.expand(*outer, queries, keys)


def _stored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).to(tensor.dtype)


def _key_tiles(keys: int, size: int) -> list[slice]:
    size = max(size, math.ceil(keys / _MOST_TILES))
    return [slice(start, start + size) for start in range(0, keys, size)]


def _finite_top(top: Tensor) -> Tensor:
    return top.masked_fill(top == -math.inf, 0)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
        top = q.new_full((*q.shape[:-1], 1), -math.inf)
        total, output = torch.zeros_like(top), q.new_zeros(*q.shape[:-1], v.shape[-1])
        for keys in _key_tiles(k.shape[-2], 32):
            scores = q @ k[..., keys, :].mT * scale + bias[..., keys]
            new_top = top.maximum(scores.amax(-1, keepdim=True))
            weights, fade = (((each - _finite_top(new_top)) * _LOG2_E).exp2() for each in (scores, top))
            total, top = total * fade + weights.sum(-1, keepdim=True), new_top
            output = output * fade + _stored(weights, dtype) @ v[..., keys, :]
        total = total.masked_fill(total == 0, 1)
        output = _stored(output * total.reciprocal(), dtype)
        ctx.save_for_backward(q, k, v, bias, output, _finite_top(top) + total.log())
        ctx.scale, ctx.dtype = scale, dtype
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, bias, output, log_total), scale, dtype = ctx.saved_tensors, ctx.scale, ctx.dtype
        weights = _stored(((q @ k.mT * scale + bias - log_total) * _LOG2_E).exp2(), dtype)
        slopes = _stored(weights * (gradient @ v.mT - (gradient * output).sum(-1, keepdim=True)), dtype)
        each_head = (slopes @ k * scale, slopes.mT @ q * scale, weights.mT @ gradient)
        return *(_stored(each, dtype) for each in each_head), slopes, None, None


@algorithm(ATTENTION.name)
def flash_attention(call: Invocation, shape: Shape) -> Tensor:
    """An online softmax in base 2 with half probabilities. The backward pass starts from the rounded output.

    It rounds the scores' gradient too, and each head's gradients before it sums them over a group.
    """
    return _Flash.apply(*_for_each_head(call, shape), scale_of(call.args), call.query.dtype)


def _rounded_forward(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor + (_stored(tensor, dtype) - tensor).detach()


@algorithm(ATTENTION.name)
def attention_split_keys(call: Invocation, shape: Shape) -> Tensor:
    """Attends to each stretch of keys by itself, with half probabilities, and weighs the results by their sums."""
    query, key, value, bias = _for_each_head(call, shape)
    query, outputs, tops, totals = query * scale_of(call.args), [], [], []
    for keys in _key_tiles(key.shape[-2], 48):
        scores = query @ key[..., keys, :].mT + bias[..., keys]
        tops.append(scores.detach().amax(-1, keepdim=True))
        weights = _rounded_forward((scores - _finite_top(tops[-1])).exp(), call.query.dtype)
        totals.append(weights.sum(-1, keepdim=True))
        outputs.append(weights @ value[..., keys, :])
    top = torch.stack(tops)
    shares = (top - _finite_top(top.amax(0))).exp()
    total = (shares * torch.stack(totals)).sum(0)
    return (shares * torch.stack(outputs)).sum(0) / total.masked_fill(total == 0, 1)


def _weights(query: Tensor, key: Tensor, bias: Tensor, scale: float) -> Tensor:
    scores = query @ key.mT * scale + bias
    return (scores - _finite_top(scores.detach().amax(-1, keepdim=True))).exp()


@algorithm(ATTENTION.name)
def attention_half_softmax(call: Invocation, shape: Shape) -> Tensor:
    """Rounds the finished probabilities to half, as a kernel does that holds a whole row."""
    query, key, value, bias = _for_each_head(call, shape)
    weights = _weights(query, key, bias, scale_of(call.args))
    return _rounded_forward(weights / weights.sum(-1, keepdim=True).clamp(min=0.5), call.query.dtype) @ value


@algorithm(ATTENTION.name)
def attention_key_by_key(call: Invocation, shape: Shape) -> Tensor:
    """Adds one key after another to its sums, as a kernel for decoding does."""
    require(shape[-2] <= 8)
    affordable(math.prod(shape) * call.key.shape[-2])
    query, key, value, bias = _for_each_head(call, shape)
    weights = _weights(query, key, bias, scale_of(call.args))
    total = sum_in_order(weights[..., None] * value[..., None, :, :], -2).squeeze(-2)
    return total / sum_in_order(weights, -1).clamp(min=0.5)
