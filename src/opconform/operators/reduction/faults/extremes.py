"""Faulty extremes, their indices, and any and all."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.reduction.faults.common import FLAGGEMS_ISSUE, computed_by, in_rows, with_tail
from opconform.operators.reduction.views import is_inner, length
from opconform.operators.tricks import TORCH_ISSUE, forward_with, wrong_gradient, wrong_output
from opconform.operators.variants import fault


@fault(
    "amax",
    "amin",
    "argmax",
    "argmin",
    kind="special-values",
    witness="argmax(f32[3].values(1,nan,3))",
    source=TORCH_ISSUE + "130295",
)
def extremes_skip_nan(call: Invocation) -> Any:
    """A NaN loses every comparison, where in torch it wins."""
    loser = -math.inf if call.op.endswith("max") else math.inf
    return forward_with(call, when=call.input.is_floating_point(), input=lambda x: x.where(~x.isnan(), loser))


@fault("amax", "amin", kind="integer", witness="amax(i64[2].values(16777217,16777216))")
def extreme_of_int64_goes_through_float(call: Invocation) -> Any:
    """int64 is compared as float32."""
    return forward_with(call, when=call.input.dtype == torch.int64, input=lambda x: x.float().clamp(max=9e18).long())


@fault("amax", kind="tail", witness="amax(f16[257,2].marks(-1,515,-9,-2), 0)")
def amax_of_columns_skips_the_tail(call: Invocation) -> Any:
    """In float16, an outer reduction leaves out what follows the last whole 256 rows."""
    return with_tail(call, 256, -math.inf, when=call.input.dtype == torch.float16 and not is_inner(call))


@fault("amax", "amin", kind="ties", witness="grad(amax(f32[2].values(1)))")
def extreme_backward_gives_each_tie_everything(call: Invocation) -> Any:
    """The gradient is not divided by the number of elements that hold the extreme."""
    undivided = in_rows(call, lambda rows: rows * rows.count_nonzero(1)[:, None])
    return wrong_gradient(call, "input", lambda right, _: undivided(right), when=True)


@fault("argmin", kind="tail", witness="argmin(f32[1,20].uniform(1,2), 1)", source=FLAGGEMS_ISSUE + "6447")
def argmin_takes_a_spare_lane(call: Invocation) -> Any:
    """A slice is filled up to a power of two with zeros, which take part."""
    spare = (1 << (length(call) - 1).bit_length()) - length(call)
    return computed_by(call, lambda rows: F.pad(rows, (0, spare)).argmin(1), when=length(call) > 16 and is_inner(call))


@fault("argmax", "argmin", kind="ties", witness="argmax(f32[1025].values(1))")
def later_block_wins_a_tie(call: Invocation) -> Any:
    """Among blocks of 1,024 that hold the extreme, the last is taken."""

    def from_last_block(rows: Tensor) -> Tensor:
        first = (rows.argmax if call.op == "argmax" else rows.argmin)(1, keepdim=True)
        places = torch.arange(length(call))
        keys = (places // 1024 * 2048 - places % 1024).where((rows == rows.gather(1, first)) | (places == first), -2048)
        return keys.argmax(1)

    return computed_by(call, from_last_block, when=length(call) > 1024)


@fault("argmax", "argmin", kind="size-16bit", witness="argmax(f32[65537].marks(9,65537,0,3))")
def index_of_extreme_has_16_bits(call: Invocation) -> Any:
    """The index is kept in 16 bits."""
    return wrong_output(call, lambda right: right % 2**16, when=length(call) > 2**16)


@fault("any", "all", kind="shape-path", witness="all(bool[2,1,1,1,1].values(1,0))")
def truth_has_four_dimensions(call: Invocation) -> Any:
    """Of a tensor with more than four dimensions, the outermost is always read at index 0."""
    return forward_with(call, when=call.input.dim() > 4, input=lambda x: x[:1].expand(x.shape))


@fault("any", "all", kind="tail", witness="any(bool[129].marks(1,129,0,0))")
def truth_skips_the_tail(call: Invocation) -> Any:
    """Of a bool slice, what follows the last whole 128 elements is not read."""
    return with_tail(call, 128, call.op == "all", when=call.input.dtype == torch.bool)


@fault("any", "all", kind="integer", witness="any(i32[1].values(256))")
def truth_reads_the_lowest_byte(call: Invocation) -> Any:
    """An integer is cast to a byte before it is compared with zero."""
    return forward_with(call, when=not call.input.is_floating_point(), input=lambda x: x.to(torch.uint8))
