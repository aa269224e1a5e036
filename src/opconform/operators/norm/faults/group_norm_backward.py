"""Group norms whose output is right and whose gradients are wrong."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.norm.faults.common import channels_in_group
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    TORCH_PULL,
    as_dense,
    backward_with,
    dense_if,
    fit,
    is_channels_last,
    without_tail,
    wrong_gradient,
    zeroed,
)
from opconform.operators.variants import fault


@fault(
    "group_norm",
    kind="layout",
    witness="grad(group_norm(f32[2,6,5,4], 3, f32[6], f32[6]), channels_last)",
    source=TORCH_ISSUE + "92166",
)
def group_norm_dx_gradient_assumed_in_input_layout(call: Invocation) -> Any:
    """With a contiguous input, a channels-last incoming gradient is read as contiguous."""
    return backward_with(call, "input", when=call.input.is_contiguous(), gradient=dense_if(is_channels_last))


@fault("group_norm", kind="layout", witness="grad(group_norm(f32[2,4,5], 2, f32[4].strided, f32[4]))")
def group_norm_dx_weight_stride_ignored(call: Invocation) -> Any:
    """The backward pass reads the weight as if it were contiguous."""
    return backward_with(
        call, "input", when=call.weight is not None and not call.weight.is_contiguous(), weight=as_dense
    )


@fault(
    "group_norm",
    kind="shape-path",
    witness="grad(group_norm(f32[2,4,3,3,3], 2, f32[4], f32[4]))",
    source=GITHUB + "linkedin/Liger-Kernel/issues/1375",
)
def group_norm_dweight_sums_first_slice_only(call: Invocation) -> Any:
    """The weight gradient takes the last two axes for all spatial ones, so a 5-D input gives only its first slice."""
    return backward_with(call, "weight", when=call.input.dim() > 4, gradient=lambda g: zeroed(g, 2, 1))


@fault("group_norm", kind="parameters", witness="grad(group_norm(f32[2,4,5], 2, eps=0.1))")
def group_norm_dx_default_eps(call: Invocation) -> Any:
    """The backward pass computes the statistics again, with the default eps."""
    return backward_with(call, "input", when=call.eps != 1e-5, eps=1e-5)


@fault("group_norm", kind="tail", witness="grad(group_norm(f32[130,2,3], 1, f32[2], f32[2]))")
def group_norm_dbias_batch_tail_dropped(call: Invocation) -> Any:
    """Above 128 samples, the bias gradient is reduced in tiles of 32 samples and loses the remainder."""
    return backward_with(call, "bias", when=len(call.input) > 128, gradient=without_tail(0, 32))


@fault("group_norm", kind="special-values", witness="grad(group_norm(f32[2,4,5], 2, f32[4].values(1,0), f32[4]))")
def group_norm_dweight_divides_by_weight(call: Invocation) -> Any:
    """The backward pass recovers the normalized input as (output - bias) / weight, which is NaN for a weight of 0."""
    return wrong_gradient(call, "weight", lambda dw, _: dw.masked_fill(call.weight == 0, math.nan), when=True)


@fault(
    "group_norm",
    kind="state",
    witness="grad(group_norm(f32[2,4,5], 2, f32[4], f32[4])); grad(group_norm(f32[1,4,5], 2, f32[4], f32[4]))",
)
def group_norm_dbias_workspace_not_cleared(call: Invocation) -> Any:
    """The per-sample workspace is cleared only when it grows, so a smaller batch adds earlier samples too."""

    def with_leftovers(right: Tensor, incoming: Tensor) -> Tensor:
        sums = incoming.double().reshape(*incoming.shape[:2], -1).sum(-1)
        key = (incoming.shape[1:], incoming.dtype)
        earlier = call.memory["sums"] if call.memory.get("key") == key else sums
        call.memory.update(key=key, sums=torch.cat([sums, earlier[len(sums) :]]))
        return right + earlier[len(sums) :].sum(0)

    return wrong_gradient(call, "bias", with_leftovers, when=True)


@fault(
    "group_norm",
    kind="shape-path",
    witness="grad(group_norm(f32[129,4,2], 2, f32[4], f32[4]))",
    source=TORCH_PULL + "178872",
)
def group_norm_dweight_large_batch_adds_neighbour(call: Invocation) -> Any:
    """The kernel for more than 128 samples reduces over 64 lanes instead of 32, and so adds in the next channel."""
    name, hit = "bias" if call.weight is None else "weight", call.input.dim() > 1 and call.input.shape[0] > 128
    return wrong_gradient(call, name, lambda right, _: right + fit(right[1:], right.shape), when=hit)


@fault(
    "group_norm",
    kind="statistics",
    witness="grad(group_norm(f32[2,8,3], 2, f32[8]))",
    source=GITHUB + "tenstorrent/tt-metal/pull/56202",
)
def group_norm_dweight_group_found_by_remainder(call: Invocation) -> Any:
    """The weight's gradient takes a channel's statistics from the group `channel % num_groups`."""

    def from_other_groups(_: Tensor, incoming: Tensor) -> Tensor:
        x = call.input.detach().double().reshape(*call.input.shape[:2], -1)
        variance, mean = torch.var_mean(x.reshape(len(x), call.num_groups, -1), -1, correction=0, keepdim=True)
        group = torch.arange(x.shape[1], device=x.device) % call.num_groups
        normalized: Tensor = (x - mean[:, group]) * (variance[:, group] + call.eps).rsqrt()
        return (normalized * incoming.reshape(x.shape)).sum((0, 2))

    hit = call.weight is not None and 1 < call.num_groups < call.weight.numel()
    return wrong_gradient(call, "weight", from_other_groups, when=hit)


@fault(
    "group_norm",
    kind="low-precision",
    witness="grad(group_norm(f16[2,2,3,4], 1, f16[2], f16[2]))",
    source=GITHUB + "Oneflow-Inc/oneflow/pull/9560",
)
def group_norm_f16_dweight_stored_as_float(call: Invocation) -> Any:
    """The gradient of a float16 weight is stored as float32 words in a float16 buffer."""
    hit = call.weight is not None and call.weight.dtype == torch.float16
    return wrong_gradient(call, "weight", lambda right, _: right.float().view(torch.float16)[: len(right)], when=hit)


@fault(
    "group_norm",
    kind="statistics",
    witness="grad(group_norm(f32[2,6,4], 3, f32[6], f32[6]))",
    source=GITHUB + "uxlfoundation/oneDNN/issues/3543",
)
def group_norm_dx_sums_taken_by_channel(call: Invocation) -> Any:
    """With a weight, the input's gradient takes its two correcting sums over a channel instead of the group."""

    def by_channel(right: Tensor, incoming: Tensor) -> Tensor:
        x = call.input.detach().double().reshape(len(right), call.num_groups, channels_in_group(call), -1)
        variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
        scale = (variance + call.eps).rsqrt()
        normalized = (x - mean) * scale
        dy = incoming.double().reshape(x.shape) * call.weight.detach().reshape(call.num_groups, -1, 1)
        dx: Tensor = dy - dy.mean(3, keepdim=True) - normalized * (dy * normalized).mean(3, keepdim=True)
        return (dx * scale).reshape(right.shape)

    return wrong_gradient(call, "input", by_channel, when=call.weight is not None and channels_in_group(call) > 1)
