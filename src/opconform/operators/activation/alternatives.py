"""Correct activations that take another way than torch does."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, require, sum_in_order, working
from opconform.operators.invocation import Invocation

LOG2_E = math.log2(math.e)
#: Formula 7.1.26 of Abramowitz and Stegun, which gives `erf` to 1.5e-7.
_ERF_SCALE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_CUBIC, _ROOT_2_OVER_PI = 0.044715, math.sqrt(2 / math.pi)

Function = Callable[[Tensor], Tensor]


class _Kernels(torch.autograd.Function):
    """A forward kernel, and a backward kernel that gets the gradient, the input, and the output as it was stored."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Function, backward: Callable[..., Tensor]) -> Tensor:
        y = forward(working(x)).to(x.dtype)
        ctx.save_for_backward(x, y)
        ctx.backward_kernel = backward
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward_kernel(*map(working, (gradient, *ctx.saved_tensors))).to(gradient.dtype), None, None


def _with_slope(call: Invocation, value: Function, slope: Function) -> Tensor:
    return _Kernels.apply(call.input, value, lambda g, x, _: g * slope(x))


def _exp(x: Tensor) -> Tensor:
    """As a GPU's fast exponential: through `exp2`, with subnormal results flushed to zero."""
    y = torch.exp2(x * LOG2_E)
    return y.masked_fill(y < torch.finfo(y.dtype).smallest_normal, 0)


def _sigmoid(x: Tensor) -> Tensor:
    return (1 + _exp(-x)).reciprocal()


@algorithm("relu", integers=True)
def relu_by_selection(call: Invocation, shape: Shape) -> Tensor:
    """Selects on x <= 0, which lets NaN through."""
    return call.input.masked_fill(call.input <= 0, 0)


@algorithm("relu")
def relu_backward_from_a_mask(call: Invocation, shape: Shape) -> Tensor:
    """The backward pass keeps a bit for x > 0, and so blocks the gradient at NaN."""
    return _Kernels.apply(call.input, lambda x: x.clamp(min=0), lambda g, x, _: g.where(x > 0, 0))


@algorithm("leaky_relu")
def leaky_relu_by_factor(call: Invocation, shape: Shape) -> Tensor:
    """Selects a factor of one or the slope, and multiplies."""
    x = working(call.input)
    return x * torch.ones_like(x).where(x > 0, call.negative_slope)


@algorithm("gelu")
def gelu_by_polynomial(call: Invocation, shape: Shape) -> Tensor:
    """Takes erf from the polynomial of Abramowitz and Stegun, as vector libraries do, and halves last."""
    require(call.approximate == "none" and call.input.dtype != torch.float64)

    def erf(x: Tensor) -> Tensor:
        t, series = 1 / (1 + _ERF_SCALE * math.sqrt(0.5) * x.abs()), torch.zeros_like(x)
        for term in _ERF_TERMS:
            series = (series + term) * t
        return (1 - series * _exp(-0.5 * x * x)).copysign(x)

    def slope(x: Tensor) -> Tensor:
        return 0.5 * (1 + erf(x)) + x * _exp(-0.5 * x * x) * (_ROOT_2_OVER_PI / 2)

    return _with_slope(call, lambda x: x * (1 + erf(x)) * 0.5, slope)


@algorithm("gelu")
def gelu_without_cancellation(call: Invocation, shape: Shape) -> Tensor:
    """Takes the gate from erfc or from a sigmoid, which keep the digits of the negative tail."""
    if call.approximate == "none":
        x = working(call.input)
        return x * (0.5 * torch.erfc(x * -math.sqrt(0.5)))

    def gate(x: Tensor) -> Tensor:
        return _sigmoid(2 * _ROOT_2_OVER_PI * x * (1 + _CUBIC * x * x))

    def slope(x: Tensor) -> Tensor:
        return gate(x) + gate(x) * (1 - gate(x)) * 2 * _ROOT_2_OVER_PI * (x + 3 * _CUBIC * x**3)

    return _with_slope(call, lambda x: x * gate(x), slope)


@algorithm("gelu")
def gelu_tanh_by_clamped_exp(call: Invocation, shape: Shape) -> Tensor:
    """Takes tanh as (e - 1) / (e + 1) of a fast exponential, whose argument is clamped so that it cannot overflow."""
    require(call.approximate == "tanh")

    def tanh(x: Tensor) -> Tensor:
        e = _exp(2 * (_ROOT_2_OVER_PI * (x + _CUBIC * x**3)).clamp(-20, 20))
        return (e - 1) / (e + 1)

    def slope(x: Tensor) -> Tensor:
        return 0.5 * (1 + tanh(x)) + 0.5 * x * (1 - tanh(x) ** 2) * _ROOT_2_OVER_PI * (1 + 3 * _CUBIC * x * x)

    return _with_slope(call, lambda x: 0.5 * x * tanh(x) + 0.5 * x, slope)


@algorithm("silu")
def silu_by_fast_exp(call: Invocation, shape: Shape) -> Tensor:
    """Multiplies by a sigmoid from exp2 and a reciprocal. The slope is s + x * s * (1 - s)."""
    return _with_slope(call, lambda x: x * _sigmoid(x), lambda x: _sigmoid(x) + x * _sigmoid(x) * (1 - _sigmoid(x)))


@algorithm("silu")
def silu_by_autograd(call: Invocation, shape: Shape) -> Tensor:
    """x * sigmoid(x), differentiated step by step."""
    x = working(call.input)
    return x * x.sigmoid()


@algorithm("softplus")
def softplus_without_overflow(call: Invocation, shape: Shape) -> Tensor:
    """max(z, 0) + log1p(exp(-|z|)) times the reciprocal of beta, with the threshold divided by beta."""
    beta, threshold = call.beta, call.threshold
    require(beta)

    def is_linear(x: Tensor) -> Tensor:
        return x > threshold / beta if beta > 0 else x < threshold / beta

    def value(x: Tensor) -> Tensor:
        return x.where(is_linear(x), ((x * beta).clamp(min=0) + _exp(-(x * beta).abs()).log1p()) * (1 / beta))

    return _with_slope(call, value, lambda x: _sigmoid(x * beta).masked_fill(is_linear(x), 1))


@algorithm("softplus")
def softplus_by_autograd(call: Invocation, shape: Shape) -> Tensor:
    """-logsigmoid(-beta * x) / beta, differentiated step by step."""
    x = working(call.input)
    return x.where(x * call.beta > call.threshold, -F.logsigmoid(x * -call.beta) / call.beta)


@algorithm("hardswish")
def hardswish_by_autograd(call: Invocation, shape: Shape) -> Tensor:
    """x * (relu6(x + 3) / 6), differentiated step by step. At the kinks it follows the installed torch."""
    x = working(call.input)
    is_kink = x.abs() == 3
    return F.hardswish(x.where(is_kink, 0)).where(is_kink, x * (F.relu6(x + 3) / 6))


@algorithm("hardswish")
def hardswish_by_hardsigmoid(call: Invocation, shape: Shape) -> Tensor:
    """Multiplies by x / 6 + 0.5, clamped, with the reciprocals of 6 and 3 as constants."""

    def backward(g: Tensor, x: Tensor, _: Tensor) -> Tensor:
        by_torch = torch.ops.aten.hardswish_backward(g, x)  # its releases differ at the kinks
        return (g * (x * (1 / 3) + 0.5)).where(x.abs() < 3, by_torch.where(x.abs() == 3, g * (x > 0)))

    return _Kernels.apply(call.input, lambda x: x * (x * (1 / 6) + 0.5).clamp(0, 1), backward)


def _softmax_with(call: Invocation, forward: Callable[[Tensor, bool], Tensor], total: Function) -> Tensor:
    """`forward` gets rows along the last dimension, and whether logarithms are wanted. `total` adds up such rows."""
    is_log = call.op == "log_softmax"
    x = torch.atleast_1d(call.input.to(call.dtype or call.input.dtype)).movedim(call.dim, -1)

    def backward(g: Tensor, _: Tensor, y: Tensor) -> Tensor:
        if is_log:
            return g - _exp(y) * total(g)
        products = working((g * y).to(x.dtype))  # CUDA makes them in a kernel of their own
        return products - y * total(products)

    return _Kernels.apply(x, lambda rows: forward(rows, is_log), backward).movedim(-1, call.dim)


def _in_order(terms: Tensor) -> Tensor:
    return sum_in_order(terms, -1)


def _in_a_tree(terms: Tensor) -> Tensor:
    return terms.sum(-1, keepdim=True)


@algorithm("softmax", "log_softmax", integers=True)
def softmax_sequential(call: Invocation, shape: Shape) -> Tensor:
    """Three passes with one accumulator each. The backward pass starts from the rounded output."""

    def forward(x: Tensor, is_log: bool) -> Tensor:
        shifted = x - x.amax(-1, keepdim=True)
        total = _in_order(shifted.exp())
        return shifted - total.log() if is_log else shifted.exp() / total

    return _softmax_with(call, forward, _in_order)


@algorithm("softmax", "log_softmax", integers=True)
def softmax_online(call: Invocation, shape: Shape) -> Tensor:
    """One pass over tiles finds the maximum and the sum together, and rescales the sum when the maximum grows."""

    def forward(x: Tensor, is_log: bool) -> Tensor:
        top, total = torch.full_like(x[..., :1], -math.inf), torch.zeros_like(x[..., :1])
        for tile in x.split(max(2, x.shape[-1] // 24), -1):
            grown = top.maximum(tile.amax(-1, keepdim=True))
            shift = grown.masked_fill(grown == -math.inf, 0)
            top, total = grown, total * _exp(top - shift) + _in_a_tree(_exp(tile - shift))
        return x - top - total.log2() * math.log(2) if is_log else _exp(x - top) * total.reciprocal()

    return _softmax_with(call, forward, _in_a_tree)


@algorithm("softmax", integers=True)
def softmax_scaled_for_exp2(call: Invocation, shape: Shape) -> Tensor:
    """Scales the logits by log2(e) before it subtracts their maximum, as attention kernels do."""
    sizes = call.input.detach().double().nan_to_num(0, 0, 0).abs()
    require(sizes.max() < 2**17)  # beyond, that costs more than a probability may lose

    def forward(x: Tensor, _: bool) -> Tensor:
        scaled = x * LOG2_E
        weights = torch.exp2(scaled - scaled.amax(-1, keepdim=True))
        return weights / _in_a_tree(weights)

    return _softmax_with(call, forward, _in_a_tree)


@algorithm("softmax", "log_softmax", integers=True)
def softmax_by_autograd(call: Invocation, shape: Shape) -> Tensor:
    """Subtracts the maximum, exponentiates and sums in float32, and is differentiated step by step."""
    x = working(call.input.to(call.dtype or call.input.dtype))
    shifted = x - x.detach().amax(call.dim, keepdim=True)
    total = shifted.exp().sum(call.dim, keepdim=True)
    return shifted - total.log() if call.op == "log_softmax" else shifted.exp() / total
