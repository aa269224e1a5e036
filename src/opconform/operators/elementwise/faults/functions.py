"""Faults of the elementary functions, most of them at an end of the domain."""

from __future__ import annotations

import math
from typing import Any

import torch

from opconform.operators.elementwise.faults.common import computed_as, has_dtype, is_integer
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    forward_with,
    truncated,
    wrong_gradient,
    wrong_output,
)
from opconform.operators.variants import fault


@fault("tanh", kind="special-values", witness="tanh(f32[4].uniform(50,60))", source=GITHUB + "sonos/tract/pull/2846")
def tanh_overflows(call: Invocation) -> Any:
    """It is a quotient of exponentials, which is NaN once they overflow."""
    return computed_as(call, lambda x: x.tanh() + (2 * x).exp() * 0, when=True)


@fault("tanh", "sigmoid", kind="low-precision", witness="tanh(f32[4].uniform(0,0.001))")
def tanh_and_sigmoid_cancel(call: Invocation) -> Any:
    """Each is taken from the other, which loses the digits of small results."""
    if call.op == "tanh":
        return computed_as(call, lambda x: 2 * (2 * x).sigmoid() - 1, when=True)
    return computed_as(call, lambda x: 0.5 * (x / 2).tanh() + 0.5, when=True)


@fault(
    "sin",
    "cos",
    kind="special-values",
    witness="sin(f32[4].uniform(1e6,1e7))",
    source=GITHUB + "tenstorrent/tt-metal/issues/55318",
)
def sine_reduces_large_angles_in_float(call: Invocation) -> Any:
    """Above 10^5, whole turns are taken off in float32."""
    function = getattr(torch, call.op)
    return computed_as(call, lambda x: function(torch.where(x.abs() > 1e5, x % (2 * math.pi), x)), when=True)


@fault("exp", kind="special-values", witness="exp(f32[4].uniform(88.1,88.7))")
def exp_saturates_early(call: Invocation) -> Any:
    """The argument is kept at or below 88, so the largest results and infinity never come."""
    return computed_as(call, lambda x: x.clamp(max=88).exp(), when=True)


@fault("log", "sqrt", "rsqrt", kind="special-values", witness="log(f32[4].uniform(-2,-1))")
def root_ignores_the_sign(call: Invocation) -> Any:
    """In float32 and bfloat16 a negative input gives the result for its magnitude, and not NaN."""
    return forward_with(call, input=torch.abs, when=has_dtype(call.input, torch.bfloat16, torch.float32))


@fault("rsqrt", "reciprocal", kind="low-precision", witness="rsqrt(f32[64].uniform(1,4))")
def estimate_is_not_refined(call: Invocation) -> Any:
    """The hardware's estimate of 16 bits is returned without Newton's step."""
    is_single = has_dtype(call.input, torch.float32)
    return wrong_output(call, lambda right: (right.view(torch.int32) & -256).view(torch.float32), when=is_single)


@fault("erf", kind="special-values", witness="erf(f32[16].uniform(2.8,3.2))")
def erf_saturates_early(call: Invocation) -> Any:
    """Beyond 3 it gives 1."""
    return computed_as(call, lambda x: torch.where(x.abs() > 3, x.sign(), x.erf()), when=True)


@fault("sqrt", "exp", kind="low-precision", witness="sqrt(bf16[64].uniform(1,4))")
def function_truncates_to_half(call: Invocation) -> Any:
    """The result is cut to the half, and not rounded."""
    is_half = has_dtype(call.input, *HALVES)
    return wrong_output(call, lambda right: truncated(call.wide(), right.dtype), when=is_half)


@fault("sigmoid", kind="special-values", witness="grad(sigmoid(f32[4].uniform(-100,-95)))")
def sigmoid_gradient_overflows(call: Invocation) -> Any:
    """The gradient is exp(-x) / (1 + exp(-x))^2, which is NaN far to the left."""
    return wrong_gradient(call, "input", lambda right, _: right + (-call.input.float()).exp() * 0, when=True)


@fault("abs", kind="integer", witness="abs(i32[2].values(16777217,-16777219))", source=TORCH_ISSUE + "190052")
def abs_takes_integers_through_float(call: Invocation) -> Any:
    """Integers go through float32, which rounds them above 2^24."""
    return wrong_output(call, lambda right: right.float(), when=is_integer(call.input))


@fault("abs", kind="ties", witness="grad(abs(f32[2].values(0,1)))")
def abs_gradient_is_one_at_zero(call: Invocation) -> Any:
    """Zero counts as positive in the backward pass."""
    return wrong_gradient(
        call, "input", lambda right, incoming: torch.where(call.input == 0, incoming, right), when=True
    )
