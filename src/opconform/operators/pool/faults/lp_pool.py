"""Faulty power-average pools."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import HALVES, backward_with, forward_with, wrong_gradient, wrong_output, zeroed
from opconform.operators.variants import fault

LP_POOLS = "lp_pool[123]d"


@fault(LP_POOLS, kind="ceil-mode", witness="lp_pool1d(f32[1,1,3], 2, 2, ceil_mode=True)")
def lp_pool_overhang_not_scaled(call: Invocation) -> Any:
    """A window that overhangs the input gives the norm of what it covers, where torch scales that to a whole window."""
    rank = int(call.op[-2])

    def plain(right: Tensor) -> Tensor:
        kernel = call.each("kernel_size", rank)
        stride = call.each("stride", rank) if call.stride else kernel
        for axis in range(-rank, 0):
            covered = call.input.shape[axis] - (right.shape[axis] - 1) * stride[axis]
            right.select(axis, -1).mul_(min(covered / kernel[axis], 1) ** (1 / call.norm_type))
        return right

    return wrong_output(call, plain, when=call.ceil_mode)


@fault(LP_POOLS, kind="parameters", witness="lp_pool2d(f32[1,1,2,2].values(1,-1), 1, 2)")
def lp_pool_sums_magnitudes(call: Invocation) -> Any:
    """With a power of 1 it sums absolute values, where torch keeps the signs."""
    return forward_with(call, when=call.norm_type == 1, input=torch.abs)


@fault(LP_POOLS, kind="parameters", witness="grad(lp_pool2d(f16[1,1,2,2].uniform(0.25,2), 1.5, 2))")
def lp_pool_backward_whole_power(call: Invocation) -> Any:
    """The half backward pass takes the power as a whole number."""
    when = call.input.dtype in HALVES and 1 < call.norm_type < math.inf and call.norm_type % 1
    return backward_with(call, "input", when=when, norm_type=int)


@fault(LP_POOLS, kind="degenerate", witness="grad(lp_pool1d(f32[1,1,2].values(0), 2, 2))")
def lp_pool_zero_window_gradient_is_nan(call: Invocation) -> Any:
    """The backward pass divides by the output, also where a window of zeros made that zero."""

    def spoilt(right: Tensor, _: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = call.input.detach().double().requires_grad_()
            pool = getattr(F, call.op.replace("lp", "avg"))
            roots = pool(leaf.square(), call.kernel_size, call.stride or call.kernel_size, 0, call.ceil_mode).sqrt()
            return right.masked_fill(torch.autograd.grad(roots.sum(), leaf)[0].isnan(), math.nan)

    return wrong_gradient(call, "input", spoilt, when=call.norm_type == 2)


@fault(LP_POOLS, kind="tail", witness="lp_pool2d(f16[1,33,2,2].channels_last, 2, 2)")
def lp_pool_channel_tail_is_zero(call: Invocation) -> Any:
    """The half kernel for channels-last inputs stops at the last whole block of 32 channels."""
    x = call.input
    when = x.dtype in HALVES and x.dim() == int(call.op[-2]) + 2 and x.stride(1) == 1 and x.shape[1] > 32
    return wrong_output(call, lambda right: zeroed(right, 1, x.shape[1] // 32 * 32), when=when)
