"""Faulty squared errors and binary cross entropies."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.loss.declared import reduction_of
from opconform.operators.tricks import (
    TORCH_ISSUE,
    as_dense,
    backward_with,
    forward_with,
    has_tail,
    is_channels_last,
    output_with,
    wrong_gradient,
    wrong_output,
)
from opconform.operators.variants import fault

BINARY = "binary_cross_entropy_with_logits"


def _losses(call: Invocation) -> Tensor:
    return output_with(call, reduction="none", size_average=None, reduce=None).flatten()


@fault("mse_loss", BINARY, kind="tail", witness="mse_loss(f32[1027], f32[1027], reduction='sum')")
def loss_sum_drops_the_last_block(call: Invocation) -> Any:
    """The second pass of a sum takes whole blocks of 1,024 only."""
    is_affected = reduction_of(call.args) == "sum" and has_tail(call.input.numel(), 1024)
    return wrong_output(call, lambda right: _losses(call)[: call.input.numel() // 1024 * 1024].sum(), when=is_affected)


@fault("mse_loss", kind="low-precision", witness="mse_loss(f16[8].uniform(100,200), f16[8])")
def mse_sum_overflows_before_the_mean(call: Invocation) -> Any:
    """The sum is rounded to float16 before it is divided."""
    is_affected = reduction_of(call.args) == "mean" and call.input.dtype == torch.float16 and call.weight is None
    return wrong_output(call, lambda right: right.masked_fill(_losses(call).sum() > 65520, math.inf), when=is_affected)


@fault("mse_loss", kind="low-precision", witness="mse_loss(f32[8].normal(1000,0.5), f32[8].normal(1000,0.5))")
def mse_expands_the_square(call: Invocation) -> Any:
    """The float32 mean is taken of x^2 - 2xt + t^2."""
    x, t = call.input, call.target
    is_affected = reduction_of(call.args) == "mean" and x.dtype == t.dtype == torch.float32 and call.weight is None
    return wrong_output(call, lambda right: (x * x - 2 * x * t + t * t).mean(), when=is_affected)


@fault("mse_loss", kind="parameters", witness="grad(mse_loss(f32[3], f32[3]))")
def mse_target_gradient_has_the_inputs_sign(call: Invocation) -> Any:
    """The target gets the input's gradient, without the change of sign."""
    return wrong_gradient(call, "target", lambda right, _: -right, when=True)


@fault("mse_loss", BINARY, kind="layout", witness="mse_loss(f32[1,3,2,2], f32[1,3,2,2].channels_last)")
def loss_walks_memory_in_one_order(call: Invocation) -> Any:
    """A reduction pairs the elements of two dense tensors by their places in memory, though their orders differ."""
    is_affected = reduction_of(call.args) != "none" and call.input.is_contiguous() and is_channels_last(call.target)
    return forward_with(call, when=is_affected, target=as_dense)


@fault(BINARY, kind="degenerate", witness=f"{BINARY}(f32[0], f32[0])", source=TORCH_ISSUE + "144104")
def binary_empty_mean_is_zero(call: Invocation) -> Any:
    """The mean of no losses is 0 instead of NaN."""
    result = call.correct()
    return result if call.input.numel() else result.nan_to_num(0)


@fault(BINARY, kind="special-values", witness=f"{BINARY}(f32[2].values(-100), f32[2].values(1))")
def binary_exponential_overflows(call: Invocation) -> Any:
    """The logarithm is taken of 1 + exp(-x), which overflows below -88.7."""
    is_affected = call.input.dtype != torch.float64
    return forward_with(call, when=is_affected, input=lambda x: x.masked_fill(x < -88.7, -math.inf))


@fault(
    BINARY, kind="parameters", witness=f"grad({BINARY}(f32[3], f32[3].uniform(0,1), pos_weight=f32[3].uniform(2,3)))"
)
def binary_dx_ignores_pos_weight(call: Invocation) -> Any:
    """Beside no weight, the backward pass leaves pos_weight out."""
    return backward_with(call, "input", when=call.weight is None and call.pos_weight is not None, pos_weight=None)


@fault(BINARY, kind="ties", witness=f"grad({BINARY}(f32[2].values(0), f32[2].values(1)))")
def binary_dx_has_a_kink_at_zero(call: Invocation) -> Any:
    """At a logit of exactly zero the derivative of |x| is taken for zero, and with it the sigmoid."""
    return backward_with(call, "input", when=True, input=lambda x: x.masked_fill(x == 0, -100))
