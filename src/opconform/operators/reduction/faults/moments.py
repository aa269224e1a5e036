"""Faulty variances, norms and logsumexps."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.reduction.faults.common import FLAGGEMS_ISSUE, computed_by, with_tail
from opconform.operators.reduction.views import is_inner, length
from opconform.operators.tricks import TORCH_ISSUE, TORCH_PULL, backward_with, forward_with, stale, wrong_gradient
from opconform.operators.variants import fault


@fault("var", kind="statistics", witness="var(f32[2].values(2281.5,2281.25), 0)", source=TORCH_ISSUE + "2470")
def var_in_one_pass(call: Invocation) -> Any:
    """Along a dimension, the variance is E[x^2] - E[x]^2 in float32."""

    def one_pass(rows: Tensor) -> Tensor:
        squares = (rows.square().mean(1) - rows.mean(1).square()).clamp(min=0) * length(call)
        return squares / max(length(call) - call.correction, 0)

    return computed_by(call, one_pass, when=call.dim is not None and call.input.dtype == torch.float32)


@fault("var", kind="parameters", witness="var(f32[4], correction=2)", source=TORCH_PULL + "91203")
def var_correction_is_a_flag(call: Invocation) -> Any:
    """Any correction but 0 counts as 1."""
    return forward_with(call, when=call.correction not in (0, 1), correction=1)


@fault("var", kind="statistics", witness="var(f32[4101].marks(100,4102,-3,3))")
def var_weighs_splits_equally(call: Invocation) -> Any:
    """The moments of blocks of 4,096 are merged as if the last block were whole."""

    def merged(rows: Tensor) -> Tensor:
        blocks = [torch.var_mean(block, 1, correction=0) for block in rows.double().split(4096, 1)]
        variances, means = (torch.stack(each, 1) for each in zip(*blocks))
        return (variances.mean(1) + means.var(1, correction=0)) * length(call) / (length(call) - call.correction)

    return computed_by(call, merged, when=length(call) > 4096)


@fault("var", kind="parameters", witness="grad(var(f32[3,2], 0, 0))")
def var_backward_is_always_unbiased(call: Invocation) -> Any:
    """For an outer reduction, the backward pass ignores the correction."""
    return backward_with(call, "input", when=not is_inner(call) and call.correction != 1, correction=1)


@fault("vector_norm", kind="tail", witness="vector_norm(f32[5].uniform(1,2), -2)", source=FLAGGEMS_ISSUE + "4599")
def vector_norm_spare_lanes_spoil_negative_orders(call: Invocation) -> Any:
    """Spare lanes are loaded as 0, whose negative power is infinite, and so the norm is 0."""
    applies = -math.inf < call.ord < 0 and length(call) % 64
    return computed_by(call, lambda rows: torch.zeros_like(rows[:, 0]), when=applies)


@fault("vector_norm", kind="low-precision", witness="vector_norm(f16[2].values(300))")
def vector_norm_squares_in_half(call: Invocation) -> Any:
    """In float16 each square is rounded, and may overflow, before it is added."""
    applies = call.input.dtype == torch.float16 and call.ord == 2 and call.dtype is None
    return computed_by(call, lambda rows: rows.square().double().sum(1).sqrt(), when=applies)


@fault("vector_norm", kind="special-values", witness="grad(vector_norm(f32[2].values(0)))")
def vector_norm_backward_divides_by_zero(call: Invocation) -> Any:
    """The gradient of a slice of zeros is 0/0."""

    def unmasked(right: Tensor, incoming: Tensor) -> Tensor:
        return right.where(torch.linalg.vector_norm(call.input.double(), 1, call.dim, True) != 0, torch.nan)

    return wrong_gradient(call, "input", unmasked, when=call.ord == 2)


@fault("vector_norm", kind="state", witness="vector_norm(f32[2,3], 2); vector_norm(f32[2,3], 1)")
def vector_norm_plan_forgets_the_order(call: Invocation) -> Any:
    """A cached plan's key lacks the order."""
    return forward_with(call, when=True, ord=stale(call, "ord"))


@fault("logsumexp", kind="special-values", witness="logsumexp(f32[2].values(-inf), 0)")
def logsumexp_subtracts_an_infinite_maximum(call: Invocation) -> Any:
    """A slice that is masked throughout gives NaN, from -inf minus -inf."""

    def shifted(rows: Tensor) -> Tensor:
        return rows.double().logsumexp(1).where(rows.amax(1) != -math.inf, torch.nan)

    return computed_by(call, shifted, when=call.input.is_floating_point())


@fault("logsumexp", kind="tail", witness="logsumexp(f32[65].uniform(-9,-8), 0)")
def logsumexp_counts_spare_lanes(call: Invocation) -> Any:
    """A slice of over 64 elements is filled up to whole blocks of 64 with 0, instead of -inf."""

    def padded(rows: Tensor) -> Tensor:
        return F.pad(rows.double(), (0, -length(call) % 64)).logsumexp(1)

    return computed_by(call, padded, when=length(call) > 64)


@fault("logsumexp", kind="tail", witness="logsumexp(f16[4097].marks(12,4098,-3,3), 0)")
def logsumexp_drops_the_last_split(call: Invocation) -> Any:
    """In float16, what follows the last whole 4,096 elements is left out."""
    return with_tail(call, 4096, -math.inf, when=call.input.dtype == torch.float16)
