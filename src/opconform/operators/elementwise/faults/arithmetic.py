"""Faults of sums, products, quotients and powers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.elementwise.faults.common import has_dtype, is_integer, is_real
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    TORCH_PULL,
    backward_summed_in_half,
    backward_with,
    forward_with,
    stale,
    wrong_gradient,
    wrong_output,
)
from opconform.operators.variants import fault


@fault("add", "sub", kind="integer", witness="add(i64[6], 4294967296)", source=TORCH_ISSUE + "78848")
def add_narrows_int64(call: Invocation) -> Any:
    """int64 is added as int32."""
    return wrong_output(call, lambda right: right.int(), when=has_dtype(call.input, torch.int64))


@fault("sub", kind="parameters", witness="sub(f32[4], 2, alpha=3)")
def sub_drops_alpha_beside_a_number(call: Invocation) -> Any:
    """The path for a Python number ignores alpha."""
    return forward_with(call, alpha=1, when=not isinstance(call.other, Tensor))


@fault("add", kind="state", witness="add(f32[4], f32[4]); add(f32[4], f32[4], alpha=2)")
def add_caches_alpha(call: Invocation) -> Any:
    """A compiled graph holds alpha as a constant, and its key omits it."""
    return forward_with(call, alpha=stale(call, "alpha"), when=is_real(call.input))


@fault("add", kind="low-precision", witness="grad(add(f16[1031,2].ints(1,2), f16[2]), uniform(1,2))")
def add_sums_a_bias_gradient_in_half(call: Invocation) -> Any:
    """The gradient of a broadcast vector is added up in its own half dtype."""
    is_bias = has_dtype(call.other, *HALVES) and call.other.dim() == 1 and is_real(call.input) and call.input.dim() > 1
    return backward_summed_in_half(call, "other", 0, when=True) if is_bias else call.correct()


@fault(
    "mul", "div", kind="low-precision", witness="div(f16[4].uniform(1000,4000), 524288)", source=TORCH_PULL + "98820"
)
def mul_rounds_a_number_to_half(call: Invocation) -> Any:
    """A Python number is cast to the tensor's half dtype, in which it may overflow."""
    if isinstance(call.other, Tensor) or not has_dtype(call.input, *HALVES):
        return call.correct()
    return forward_with(call, other=torch.tensor(float(call.other)).to(call.input.dtype).item(), when=True)


@fault("mul", kind="integer", witness="mul(i32[4].ints(1,9), 2.5)", source=GITHUB + "tenstorrent/tt-metal/pull/55680")
def mul_truncates_a_number(call: Invocation) -> Any:
    """Beside an integer tensor, a number loses its fraction."""
    return forward_with(call, other=lambda n: n // 1, when=is_integer(call.input) and isinstance(call.other, float))


@fault(
    "div",
    kind="parameters",
    witness="div(i32[4].ints(1,1), -2, rounding_mode='floor')",
    source=GITHUB + "IntelPython/dpctl/issues/1247",
)
def div_floors_integers_towards_zero(call: Invocation) -> Any:
    """The floor of two integers is C's division."""
    is_whole = is_integer(call.input) and not is_real(call.other) and not isinstance(call.other, float)
    is_safe = is_whole and not (torch.as_tensor(call.other) == -1).any()
    return forward_with(call, rounding_mode="trunc", when=is_safe and call.rounding_mode == "floor")


@fault(
    "div",
    kind="integer",
    witness="div(i32[8].ints(1000000000,2000000000), 3, rounding_mode='floor')",
    source=GITHUB + "kulinseth/pytorch/pull/243",
)
def div_takes_integers_through_float(call: Invocation) -> Any:
    """int32 is divided in float32, and then rounded."""
    return forward_with(call, input=Tensor.float, when=has_dtype(call.input, torch.int32) and call.rounding_mode)


@fault("div", kind="special-values", witness="grad(div(f32[4].uniform(1e24,1e25), f32[4].uniform(1e24,1e25)))")
def div_gradient_squares_the_divisor(call: Invocation) -> Any:
    """The divisor's gradient is -g * a / (b * b) in float32, whose square leaves the range."""
    if not (has_dtype(call.other, torch.float32) and is_real(call.input)) or call.rounding_mode:
        return call.correct()

    def squared(right: Tensor, incoming: Tensor) -> Tensor:
        return (-incoming * call.input / (call.other * call.other)).sum_to_size(right.shape)

    return wrong_gradient(call, "other", squared, when=True)


@fault(
    "pow", kind="special-values", witness="pow(f32[4].uniform(-2,-1), 3)", source=GITHUB + "luminal-ai/luminal/pull/491"
)
def pow_loses_the_sign(call: Invocation) -> Any:
    """A number as the exponent goes through the logarithm of |x|, so odd powers come out positive."""
    return forward_with(call, input=Tensor.abs, when=is_real(call.input) and not isinstance(call.exponent, Tensor))


@fault("pow", kind="integer", witness="pow(i64[2].values(3,7), i64[2].values(39,21))")
def pow_takes_integers_through_double(call: Invocation) -> Any:
    """Integer powers are computed in float64, which loses digits past 2^53."""
    return wrong_output(call, lambda right: right.double(), when=has_dtype(call.input, torch.int64))


@fault("pow", kind="special-values", witness="grad(pow(f32[2].values(0,1), 0))")
def pow_gradient_is_nan_at_zero(call: Invocation) -> Any:
    """The gradient of x ** 0 is 0 * x ** -1, which is NaN at zero."""
    if isinstance(call.exponent, Tensor) or call.exponent != 0:
        return call.correct()
    return wrong_gradient(call, "input", lambda right, _: right / call.input, when=True)


@fault(
    "addcmul",
    "addcdiv",
    kind="special-values",
    witness="addcmul(f32[4], f32[4].values(nan), f32[4], value=0)",
    source=TORCH_PULL + "196924",
)
def addcmul_skips_a_value_of_zero(call: Invocation) -> Any:
    """With a value of 0 the input is copied, which drops the factors' NaN."""
    return wrong_output(call, lambda right: call.input.expand_as(right), when=call.value == 0)


@fault(
    "addcmul",
    kind="special-values",
    witness="addcmul(f16[4], f16[4].uniform(300,900), f16[4].uniform(300,900), value=0.001)",
)
def addcmul_overflows_in_half(call: Invocation) -> Any:
    """The product of two float16 tensors is stored before it is scaled."""
    is_half = all(each.dtype == torch.float16 for each in call.tensors)
    return wrong_output(call, lambda right: right + (call.tensor1 * call.tensor2) * 0, when=is_half)


@fault("lerp", kind="parameters", witness="lerp(f32[4], f32[4], 1.5)")
def lerp_clamps_the_weight(call: Invocation) -> Any:
    """A number as the weight is kept between 0 and 1, so it cannot extrapolate."""
    return forward_with(call, weight=lambda w: min(max(w, 0), 1), when=not isinstance(call.weight, Tensor))


@fault("lerp", kind="shape-path", witness="grad(lerp(f32[3,4], f32[3,4], f32[4]))")
def lerp_gradient_reads_one_weight(call: Invocation) -> Any:
    """Where the weight is broadcast, the gradient of the end uses only its first element."""
    is_broadcast = isinstance(call.weight, Tensor) and 0 < call.weight.numel() < call.end.numel()
    return backward_with(call, "end", weight=lambda w: w.flatten()[0].expand_as(w), when=is_broadcast)
