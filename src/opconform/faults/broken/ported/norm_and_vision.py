"""Faults of group norm, resizing, grid sampling and pixel shuffles."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.faults.broken.reported import GITHUB, spelled_out
from opconform.faults.broken.tricks import (
    TORCH_ISSUE,
    as_dense,
    backward_with,
    forward_with,
    output_shape,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.faults.library import Invocation, fault


def _channels_in_group(call: Invocation) -> int:
    return int(call.input.shape[1] // call.num_groups)


def _is_image_mode(call: Invocation, *modes: str) -> bool:
    return call.input.dim() == 4 and call.mode in modes and not call.antialias


def _image_scales(call: Invocation) -> tuple[float, ...]:
    return () if call.scale_factor is None else spelled_out(call, "scale_factor", 2)


@fault(
    "group_norm",
    kind="statistics",
    witness="grad(group_norm(f32[2,6,4], 3, f32[6], f32[6]))",
    source=GITHUB + "uxlfoundation/oneDNN/issues/3543",
)
def group_norm_dx_sums_taken_by_channel(call: Invocation) -> Any:
    """With a weight, the input's gradient takes its two correcting sums over a channel instead of the group."""

    def by_channel(right: Tensor, incoming: Tensor) -> Tensor:
        x = call.input.detach().double().reshape(len(right), call.num_groups, _channels_in_group(call), -1)
        variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
        scale = (variance + call.eps).rsqrt()
        normalized = (x - mean) * scale
        dy = incoming.double().reshape(x.shape) * call.weight.detach().reshape(call.num_groups, -1, 1)
        dx: Tensor = dy - dy.mean(3, keepdim=True) - normalized * (dy * normalized).mean(3, keepdim=True)
        return (dx * scale).reshape(right.shape)

    return wrong_gradient(call, "input", by_channel, when=call.weight is not None and _channels_in_group(call) > 1)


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

    count = _channels_in_group(call) * math.prod(call.input.shape[2:])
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

    return wrong_output(call, cut, when=_channels_in_group(call) > 1024)


@fault(
    "interpolate",
    kind="coordinates",
    witness="grad(interpolate(f32[1,1,4,3], (8,6), mode='bilinear'))",
    source=GITHUB + "intel/torch-xpu-ops/issues/4322",
)
def bilinear_dx_column_offset_by_height(call: Invocation) -> Any:
    """The unaligned enlarging backward kernel finds a column by subtracting the input's height, not its width."""
    if not _is_image_mode(call, "bilinear") or call.align_corners:
        return call.correct()
    (height, width), (rows, columns) = call.input.shape[2:], output_shape(call)[-2:]

    def shifted(dy: Tensor) -> Tensor:
        read = torch.arange(dy.shape[-1], device=dy.device) + (width - height) // (2 * width)
        return dy.index_select(-1, read.clamp(min=0))

    return backward_with(call, "input", when=width < height < rows and width < columns, gradient=shifted)


@fault(
    "interpolate",
    kind="coordinates",
    witness="interpolate(f32[1,1,4,4], scale_factor=1.5)",
    source=GITHUB + "Oneflow-Inc/oneflow/pull/5347",
)
def nearest_fractional_scale_adds_half_pixel(call: Invocation) -> Any:
    """Half a pixel is added to the output position, which shows with a scale factor that is not whole."""
    hit = _is_image_mode(call, "nearest") and any(scale % 1 for scale in _image_scales(call))
    return forward_with(call, when=hit, mode="nearest-exact")


@fault(
    "interpolate",
    kind="coordinates",
    witness="interpolate(f32[1,2,3,3], scale_factor=1.5, mode='bicubic')",
    source=GITHUB + "flagos-ai/FlagGems/issues/5216",
)
def bicubic_given_scale_ignored(call: Invocation) -> Any:
    """The sampling step comes from the two sizes, even where a scale factor was given."""
    plain = _is_image_mode(call, "bicubic") and not call.align_corners
    hit = plain and any(size * scale % 1 for size, scale in zip(call.input.shape[2:], _image_scales(call)))
    return forward_with(call, when=hit, recompute_scale_factor=True)


@fault(
    "interpolate",
    kind="shape-path",
    witness="interpolate(f32[1,1,2,40], (2,8))",
    source=GITHUB + "CVCUDA/CV-CUDA/issues/44",
)
def resize_quad_read_too_short_beyond_fourfold(call: Invocation) -> Any:
    """The nearest and bicubic kernels read once for 4 columns, too little when the width shrinks more than fourfold."""

    def short(y: Tensor) -> Tensor:
        y[..., 3::4] = y[..., 2:-1:4].clone()
        return y

    hit = _is_image_mode(call, "nearest", "bicubic") and call.input.shape[-1] > 4 * output_shape(call)[-1]
    return wrong_output(call, short, when=hit)


@fault(
    "grid_sample",
    kind="layout",
    witness="grid_sample(f32[1,2,3,4,4], f32[1,2,2,2,3].transposed, align_corners=False)",
    source=TORCH_ISSUE + "171602",
)
def grid_sample_3d_permuted_grid_read_as_dense(call: Invocation) -> Any:
    """The volumetric kernel reads a grid that is not contiguous as if it were."""
    return forward_with(call, when=call.input.dim() == 5 and not call.grid.is_contiguous(), grid=as_dense)


@fault(
    "pixel_shuffle",
    kind="parameters",
    witness="pixel_shuffle(f32[1,12,2,2], 2)",
    source=GITHUB + "ARM-software/ComputeLibrary/issues/1036",
)
def pixel_shuffle_output_channel_varies_fastest(call: Invocation) -> Any:
    """An output channel gathers input channels that lie apart instead of side by side."""

    def apart(x: Tensor) -> Tensor:
        return x.unflatten(1, (call.upscale_factor**2, -1)).transpose(1, 2).flatten(1, 2)

    return forward_with(call, when=call.input.dim() == 4, input=apart)
