"""Faults of selections, comparisons and logic."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.operators.elementwise.faults.common import COMPARISONS, has_dtype, is_integer, is_real
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import GITHUB, TORCH_ISSUE, TORCH_PULL, forward_with, wrong_gradient, wrong_output
from opconform.operators.variants import fault


@fault("clamp", kind="special-values", witness="clamp(f32[2].values(nan,1), -100, 100)", source=TORCH_ISSUE + "120899")
def clamp_drops_nan(call: Invocation) -> Any:
    """NaN becomes the lower limit."""
    lowest = -math.inf, math.inf, -math.inf
    return forward_with(call, input=lambda x: x.nan_to_num(*lowest), when=is_real(call.input) and call.min is not None)


@fault("clamp", kind="parameters", witness="clamp(f32[4], 1, -1)", source=TORCH_PULL + "122148")
def clamp_takes_the_upper_limit_first(call: Invocation) -> Any:
    """Where the limits cross, the lower one wins."""
    return wrong_output(
        call, lambda right: right.clamp(min=call.min), when=call.min is not None and is_real(call.input)
    )


@fault(
    "maximum",
    "minimum",
    kind="special-values",
    witness="maximum(f32[2], f32[2].values(nan))",
    source=GITHUB + "openvinotoolkit/openvino/pull/37931",
)
def maximum_drops_nan(call: Invocation) -> Any:
    """It is C's fmax or fmin, which returns the operand that is not NaN."""
    function = torch.fmax if call.op == "maximum" else torch.fmin
    return wrong_output(call, lambda right: function(call.input, call.other), when=is_real(call.input))


@fault("maximum", "minimum", kind="ties", witness="grad(maximum(f32[2].values(1), f32[2].values(1)))")
def maximum_gives_a_tie_to_both(call: Invocation) -> Any:
    """At a tie the first operand gets the whole gradient, and the second still gets its half."""

    def doubled(right: Tensor, incoming: Tensor) -> Tensor:
        return torch.where(call.input == call.other, incoming, right)

    return wrong_gradient(call, "input", doubled, when=call.input.shape == call.other.shape)


@fault(*COMPARISONS, kind="integer", witness="eq(i64[2].values(16777217), i64[2].values(16777216))")
def compare_takes_integers_through_float(call: Invocation) -> Any:
    """Two integer tensors are compared in float32."""
    return forward_with(
        call, input=Tensor.float, other=Tensor.float, when=is_integer(call.input) and is_integer(call.other)
    )


@fault("le", "ge", kind="special-values", witness="le(f32[2].values(nan), f32[2])")
def compare_negates_its_opposite(call: Invocation) -> Any:
    """`le` is "not greater", and `ge` is "not less", so both hold for NaN."""
    return wrong_output(call, lambda right: right | call.input.isnan(), when=True)


@fault("lt", "ge", kind="integer", witness="lt(i64[2].values(1), 1.5)")
def compare_truncates_a_number(call: Invocation) -> Any:
    """Beside an integer tensor, a number is cast to the tensor's dtype."""
    is_fraction = isinstance(call.other, float) and math.isfinite(call.other)
    return forward_with(call, other=math.trunc, when=is_integer(call.input) and is_fraction)


@fault("isfinite", kind="special-values", witness="isfinite(bf16[2].values(100000))")
def isfinite_uses_the_range_of_float16(call: Invocation) -> Any:
    """bfloat16 is cast to float16 first."""
    return forward_with(call, input=Tensor.half, when=has_dtype(call.input, torch.bfloat16))


@fault("logical_not", kind="integer", witness="logical_not(i32[2].values(256))")
def logical_not_reads_one_byte(call: Invocation) -> Any:
    """An integer is cast to a byte before it is tested."""
    return forward_with(call, input=Tensor.byte, when=is_integer(call.input))
