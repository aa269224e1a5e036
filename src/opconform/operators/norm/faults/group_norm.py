"""Group norms whose forward pass is wrong."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.norm.faults.common import channels_in_group
from opconform.operators.tricks import GITHUB, forward_with, read_as, wrong_output, zeroed
from opconform.operators.variants import fault


def _grouped(call: Invocation) -> Tensor:
    """The input in float64, one row for each group of each sample."""
    return call.input.detach().double().reshape(len(call.input), call.num_groups, -1)


def _group_size(call: Invocation) -> int:
    return math.prod(call.input.shape[1:]) // call.num_groups


def _normalized(call: Invocation, mean: Tensor, variance: Tensor) -> Tensor:
    """The output for these statistics, which have one value for each row of `_grouped`."""
    rows = (_grouped(call) - mean[..., None]) * (variance.double()[..., None] + call.eps).rsqrt()
    y = rows.view(*call.input.shape[:2], -1)
    y = y if call.weight is None else y * call.weight[:, None]
    return (y if call.bias is None else y + call.bias[:, None]).reshape(call.input.shape)


@fault(
    "group_norm",
    kind="statistics",
    witness="group_norm(f32[1,2,40,40].normal(1000,1), 2)",
    source=GITHUB + "PaddlePaddle/Paddle/issues/16654",
)
def group_norm_one_pass_variance(call: Invocation) -> Any:
    """For groups of more than 1,024 elements, the variance is E[x^2] - E[x]^2 in float32."""

    def one_pass(_: Tensor) -> Tensor:
        rows = _grouped(call)
        return _normalized(call, rows.mean(-1), rows.square().mean(-1).float() - rows.mean(-1).float().square())

    return wrong_output(call, one_pass, when=call.input.dtype != torch.float64 and _group_size(call) > 1024)


@fault(
    "group_norm",
    kind="low-precision",
    witness="group_norm(f16[1,4,6,6].uniform(-900,900), 4)",
    source=GITHUB + "neuroneural/brainchop-cli/pull/56",
)
def group_norm_f16_square_overflows(call: Invocation) -> Any:
    """Float16 deviations are squared in float16, which overflows from 256 on."""

    def overflowing(_: Tensor) -> Tensor:
        rows = _grouped(call)
        squares = (rows - rows.mean(-1, keepdim=True)).square()
        return _normalized(call, rows.mean(-1), squares.masked_fill(squares.half().isinf(), math.inf).mean(-1))

    return wrong_output(call, overflowing, when=call.input.dtype == torch.float16)


@fault("group_norm", kind="statistics", witness="group_norm(f32[2,8].normal(0,0.003), 2)")
def group_norm_eps_is_a_floor(call: Invocation) -> Any:
    """The kernel for inputs without spatial axes uses max(variance, eps) instead of their sum."""

    def floored(_: Tensor) -> Tensor:
        rows = _grouped(call)
        return _normalized(call, rows.mean(-1), (rows.var(-1, correction=0) - call.eps).clamp(min=0))

    return wrong_output(call, floored, when=call.input.dim() == 2)


@fault("group_norm", kind="statistics", witness="group_norm(f32[1,2,4100], 1)")
def group_norm_split_variance_is_unbiased(call: Invocation) -> Any:
    """Groups of more than 8,192 elements divide their variance by n - 1."""
    return wrong_output(
        call,
        lambda _: _normalized(call, _grouped(call).mean(-1), _grouped(call).var(-1)),
        when=_group_size(call) > 8192,
    )


@fault(
    "group_norm",
    kind="tail",
    witness="group_norm(f32[2,12,8,8].uniform(1,2), 4)",
    source=GITHUB + "flagos-ai/FlagGems/issues/4984",
)
def group_norm_masked_lanes_enter_variance(call: Invocation) -> Any:
    """The channels of a group are rounded up to a power of two, and the spare lanes add mean^2 to the variance."""
    width = call.input.shape[1] // call.num_groups
    spare = (1 << (width - 1).bit_length()) - width

    def with_spare_lanes(_: Tensor) -> Tensor:
        variance, mean = torch.var_mean(_grouped(call), -1, correction=0)
        return _normalized(call, mean, variance + mean.square() * spare / width)

    return wrong_output(call, with_spare_lanes, when=spare and call.input.dim() == 4)


@fault("group_norm", kind="parameters", witness="group_norm(f32[2,4,5], 2, None, f32[4])")
def group_norm_bias_needs_weight(call: Invocation) -> Any:
    """The bias is added only if there is a weight too."""
    return forward_with(call, when=call.weight is None, bias=None)


@fault("group_norm", kind="mutation", witness="group_norm(f32[2,4,5], 1)")
def group_norm_centres_input_in_place(call: Invocation) -> Any:
    """In inference with one group, the mean is subtracted from the caller's tensor."""
    result, x = call.correct(), call.input
    if call.num_groups == 1 and x.numel() and x.is_contiguous() and not result.requires_grad:
        rows = x.data.view(len(x), -1)
        rows.sub_(rows.mean(-1, keepdim=True))
    return result


@fault("group_norm", kind="npu-format", witness="group_norm(f32[2,6,4,4].nc1hwc0, 1)")
def group_norm_nc1hwc0_statistics_count_padding(call: Invocation) -> Any:
    """With one group in NC1HWC0, the statistics include the zero channels that fill the last block."""

    def with_padding(_: Tensor) -> Tensor:
        spare = -call.input.shape[1] % 16 * math.prod(call.input.shape[2:])
        variance, mean = torch.var_mean(F.pad(_grouped(call), (0, spare)), -1, correction=0)
        return _normalized(call, mean, variance)

    return wrong_output(call, with_padding, when=call.npu_format() == "nc1hwc0" and call.num_groups == 1)


@fault(
    "group_norm",
    kind="low-precision",
    witness="group_norm(f16[1,4,64,65], 1)",
    source=GITHUB + "tracel-ai/burn/issues/5382",
)
def group_norm_f16_reciprocal_count_flushed(call: Invocation) -> Any:
    """From 2^14 elements in a group, the float16 reciprocal of the count is flushed, so both moments are zero."""

    def without_moments(_: Tensor) -> Tensor:
        y: Tensor = call.input.double().movedim(1, -1) / math.sqrt(max(call.eps, 0))
        y = y if call.weight is None else y * call.weight.flatten()
        return (y if call.bias is None else y + call.bias.flatten()).movedim(-1, 1)

    count = channels_in_group(call) * math.prod(call.input.shape[2:])
    return wrong_output(call, without_moments, when=call.input.dtype == torch.float16 and count >= 2**14)


@fault(
    "group_norm",
    kind="shape-path",
    witness="group_norm(f32[1,1040,2], 1)",
    source=GITHUB + "openvinotoolkit/openvino/pull/25574",
)
def group_norm_group_cut_at_work_group_size(call: Invocation) -> Any:
    """One work group of at most 1024 handles the channels of a group, and the rest are left out."""

    def cut(y: Tensor) -> Tensor:
        return zeroed(y.unflatten(1, (call.num_groups, -1)), 2, 1024).flatten(1, 2)

    return wrong_output(call, cut, when=channels_in_group(call) > 1024)


@fault("group_norm", kind="parameters", witness="group_norm(f16[2,4,3], 2, f32[4], f32[4])")
def group_norm_float32_weight_read_as_half(call: Invocation) -> Any:
    """Beside a half input, a float32 weight is read as if it were half too."""
    is_mixed = call.weight is not None and call.weight.dtype != call.input.dtype
    return forward_with(call, when=is_mixed, weight=read_as(call.input.dtype))
