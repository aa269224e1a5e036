"""Faults in the loop that all elementwise kernels share: strides, tails and the place of the result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.elementwise.faults.common import has_dtype
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    TORCH_ISSUE,
    TORCH_PULL,
    aligned_down,
    as_dense,
    backward_with,
    dense_if,
    forward_with,
    has_tail,
    is_channels_last,
    without_tail,
    wrapped,
    wrong_output,
)
from opconform.operators.variants import fault


def _is_scattered(out: Any) -> bool:
    return out is not None and not out.is_contiguous()


@fault(
    "addcmul",
    "addcdiv",
    "lerp",
    kind="layout",
    witness="addcdiv_(f32[3,2].transposed, f32[3,2], f32[3,2].uniform(1,2))",
    source=TORCH_ISSUE + "118115",
)
def update_lands_in_a_copy(call: Invocation) -> Any:
    """A tensor that is not contiguous is copied, and the result is left in that copy."""
    result = call.correct()
    return call.out if _is_scattered(call.out) else result


@fault(
    "neg",
    "bitwise_and",
    "bitwise_or",
    kind="layout",
    witness="bitwise_and(i32[3,2], i32[3,2], out=i32[3,2].transposed)",
    source=TORCH_PULL + "146085",
)
def result_ignores_the_strides_of_out(call: Invocation) -> Any:
    """A transposed destination is written as if it were contiguous."""
    is_transposed = _is_scattered(call.out) and call.out.dim() > 1 and call.out.mT.is_contiguous()
    return wrong_output(call, lambda right: right.view(right.mT.shape).mT, when=is_transposed)


@fault("mul", "gt", kind="layout", witness="mul(f16[2,3,2,2], f16[2,3,2,2].channels_last)")
def second_operand_is_read_as_dense(call: Invocation) -> Any:
    """In float16, a contiguous input picks the flat loop, whatever the strides of the other operand."""
    is_flat = has_dtype(call.input, torch.float16) and call.input.is_contiguous() and isinstance(call.other, Tensor)
    return forward_with(call, other=as_dense, when=is_flat and call.other.shape == call.input.shape)


@fault("neg", "erf", kind="tail", witness="neg(bf16[1025])")
def vector_loop_drops_its_tail(call: Invocation) -> Any:
    """In bfloat16, what follows the last whole block of 1,024 stays zero."""
    is_ragged = has_dtype(call.input, torch.bfloat16) and has_tail(call.input.numel(), 1024)
    return wrong_output(call, lambda right: without_tail(0, 1024)(right.flatten()).view(right.shape), when=is_ragged)


@fault("reciprocal", "minimum", kind="layout", witness="reciprocal(f32[64].offset)")
def vector_load_drops_the_offset(call: Invocation) -> Any:
    """Whole vectors are loaded from the aligned address before the tensor's start."""
    return forward_with(call, input=aligned_down, when=call.input.is_contiguous() and call.input.numel() % 16 == 0)


@fault("cos", "ne", kind="tail", witness="cos(f32[65540])")
def flat_index_wraps(call: Invocation) -> Any:
    """The index of an element has 16 bits."""
    is_long = call.input.numel() > 2**16
    return wrong_output(call, lambda right: wrapped(0, 2**16)(right.flatten()).view(right.shape), when=is_long)


@fault("tanh", kind="layout", witness="grad(tanh(f32[1,3,7,4].channels_last), channels_last)")
def tanh_gradient_is_read_as_dense(call: Invocation) -> Any:
    """A channels-last incoming gradient is read as if it were contiguous."""
    return backward_with(call, "input", gradient=dense_if(is_channels_last), when=True)
