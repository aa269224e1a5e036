"""Faults in the forward pass of `interpolate` and its older names."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    TORCH_PULL,
    aligned_down,
    fit,
    forward_with,
    has_tail,
    is_channels_last,
    output_shape,
    output_with,
    read_as_channels_last,
    stale,
    unwritten_output,
    wrong_output,
)
from opconform.operators.variants import fault
from opconform.operators.vision.faults.common import by_size, is_image_mode, scale_is_used


def _image_scales(call: Invocation) -> tuple[float, ...]:
    return () if call.scale_factor is None else call.each("scale_factor", 2)


@fault(
    "interpolate",
    kind="layout",
    witness="interpolate(f32[2,3,4,5].channels_last, scale_factor=2)",
    source=TORCH_PULL + "54744",
)
def nearest_channels_last_doubling_written_as_contiguous(call: Invocation) -> Any:
    """The nearest kernel for exact doubling writes a channels-last output as if it were contiguous."""
    doubled = output_shape(call)[2:] == tuple(2 * size for size in call.input.shape[2:])
    hit = call.mode == "nearest" and doubled and is_channels_last(call.input)
    return wrong_output(call, read_as_channels_last, when=hit)


@fault(
    "interpolate",
    kind="degenerate",
    witness="interpolate(f32[1,3,1,1].channels_last, size=(2,3), mode='bilinear')",
    source=TORCH_ISSUE + "88183",
)
def bilinear_channels_last_single_pixel_gives_zeros(call: Invocation) -> Any:
    """Bilinear resizing of a single pixel with channels-last strides gives zeros."""
    x = call.input
    return wrong_output(
        call, torch.zeros_like, when=call.mode == "bilinear" and x.shape[2:] == (1, 1) and x.stride(-1) > 1
    )


@fault(
    "interpolate",
    kind="coordinates",
    witness="interpolate(f32[1,1,5,7], scale_factor=1.7)",
    source=GITHUB + "ml-explore/mlx/issues/2186",
)
def nearest_fractional_scale_recomputed(call: Invocation) -> Any:
    """Two-dimensional nearest resizing takes its scale from the sizes instead of scale_factor."""
    hit = call.mode == "nearest" and call.input.dim() == 4 and scale_is_used(call)
    return forward_with(call, when=hit, **by_size(call))


@fault(
    "interpolate",
    kind="coordinates",
    witness="interpolate(f32[1,2,8], size=4, mode='nearest-exact')",
    source=TORCH_ISSUE + "134430",
)
def nearest_exact_whole_coordinate_rounds_down(call: Invocation) -> Any:
    """Where a one-dimensional nearest-exact coordinate is a whole number, the pixel before it is taken."""

    def rounding_down(y: Tensor) -> Tensor:
        size, count = call.input.shape[-1], y.shape[-1]
        twice = (2 * torch.arange(count, device=y.device) + 1) * size
        return call.input.index_select(-1, (twice - 1) // (2 * count))

    hit = call.mode == "nearest-exact" and call.input.dim() == 3 and not scale_is_used(call)
    return wrong_output(call, rounding_down, when=hit)


@fault(
    "interpolate",
    kind="low-precision",
    witness="interpolate(f16[1,2,700], size=1100, mode='linear', align_corners=True)",
)
def linear_f16_coordinates_in_half(call: Invocation) -> Any:
    """Linear float16 resizing with aligned corners computes its coordinates in float16."""

    def with_half_coordinates(y: Tensor) -> Tensor:
        x, last = call.input.double(), call.input.shape[-1] - 1
        place = torch.linspace(0, last, y.shape[-1], device=y.device).half().double().clamp(max=last)
        left = place.long()
        return torch.lerp(x[..., left], x[..., (left + 1).clamp(max=last)], place - left)

    hit = call.mode == "linear" and call.align_corners and call.input.dtype == torch.float16
    return wrong_output(call, with_half_coordinates, when=hit)


@fault(
    "interpolate",
    kind="unwritten",
    witness="interpolate(f32[1,1,40,12], size=(18,6), mode='bicubic', antialias=True)",
    source=GITHUB + "microsoft/onnxruntime/issues/25264",
)
def bicubic_antialias_last_rows_unwritten(call: Invocation) -> Any:
    """Antialiased bicubic resizing launches whole tiles of 16 rows only."""
    rows = output_shape(call)[-2]
    hit = call.mode == "bicubic" and call.antialias and has_tail(rows, 16)
    return unwritten_output(call, -2, rows // 16 * 16, when=hit)


@fault(
    "interpolate", kind="parameters", witness="interpolate(f32[1,1,12,4], size=(4,8), mode='bilinear', antialias=True)"
)
def bilinear_antialias_skipped_if_one_axis_grows(call: Invocation) -> Any:
    """Bilinear antialiasing is switched off unless both axes shrink or stay."""
    grows = any(count > size for size, count in zip(call.input.shape[2:], output_shape(call)[2:]))
    return forward_with(call, when=call.mode == "bilinear" and call.antialias and grows, antialias=False)


@fault(
    "interpolate", kind="integer", witness="interpolate(u8[1,1,4,5].values(0,0,255,255), size=(9,9), mode='bicubic')"
)
def bicubic_uint8_overshoot_wraps(call: Invocation) -> Any:
    """Bicubic uint8 results below 0 or above 255 wrap round instead of being clamped."""

    def wrapping(right: Tensor) -> Tensor:
        exact = output_with(call, input=Tensor.double).round()
        return torch.where((exact < 0) | (exact > 255), exact % 256, right.double())

    return wrong_output(call, wrapping, when=call.mode == "bicubic" and call.input.dtype == torch.uint8)


@fault(
    "interpolate",
    kind="degenerate",
    witness="interpolate(f32[1,2,4,4], size=(1,3), mode='bilinear', align_corners=True)",
)
def bilinear_aligned_single_row_divides_by_zero(call: Invocation) -> Any:
    """With aligned corners and one output row, the bilinear scale is a division by zero."""
    hit = call.mode == "bilinear" and call.align_corners and output_shape(call)[-2] == 1
    return wrong_output(call, lambda y: y.double().fill_(math.nan), when=hit and call.input.is_floating_point())


@fault(
    "interpolate",
    kind="state",
    witness="interpolate(f32[1,1,4,4], size=7, mode='bilinear'); "
    "interpolate(f32[1,1,4,4], size=7, mode='bilinear', align_corners=True)",
)
def bilinear_weight_table_ignores_align_corners(call: Invocation) -> Any:
    """The cached table of bilinear weights is keyed without align_corners."""
    return call.correct(align_corners=stale(call, "align_corners")) if call.mode == "bilinear" else call.correct()


@fault("interpolate", kind="validation", witness="rejects(interpolate(f32[1,2,4,4], size=6, align_corners=True))")
def nearest_accepts_align_corners(call: Invocation) -> Any:
    """align_corners is accepted with nearest, which has no such option."""
    return call.correct(align_corners=None) if call.mode == "nearest" else call.correct()


@fault("upsample", kind="layout", witness="upsample(f32[1,2,3,3,3].offset, size=4, mode='trilinear')")
def upsample_trilinear_input_assumed_aligned(call: Invocation) -> Any:
    """Trilinear vector loads start at the 16-byte boundary before the input."""
    return forward_with(call, when=call.mode == "trilinear" and call.input.storage_offset(), input=aligned_down)


@fault("upsample_bilinear", kind="npu-format", witness="upsample_bilinear(f32[1,2,4,4].nc1hwc0, size=7)")
def upsample_bilinear_nc1hwc0_corners_not_aligned(call: Invocation) -> Any:
    """The NC1HWC0 kernel uses half-pixel centres instead of aligned corners."""
    hit = call.npu_format() == "nc1hwc0" and call.input.is_floating_point()
    return wrong_output(call, lambda y: F.interpolate(call.input.double(), y.shape[2:], mode="bilinear"), when=hit)


@fault(
    "interpolate",
    kind="degenerate",
    witness="interpolate(f32[1,3,3,4], size=(3,4), mode='bicubic')",
    source=TORCH_ISSUE + "22312",
)
def bicubic_same_size_copy_transposed(call: Invocation) -> Any:
    """The bicubic shortcut for an unchanged size copies rows to columns."""
    hit = call.mode == "bicubic" and not call.antialias and output_shape(call) == tuple(call.input.shape)
    return wrong_output(call, lambda y: fit(y.mT, y.shape).contiguous(), when=hit)


@fault(
    "interpolate",
    kind="layout",
    witness="interpolate(u8[1,3,4,5].strides(3,1,15,3), size=(3,3), mode='bilinear', antialias=True)",
    source=TORCH_PULL + "100258",
)
def bilinear_uint8_unsqueezed_image_written_channels_last(call: Invocation) -> Any:
    """A channels-last uint8 image with an unsqueezed batch axis gets channels-last data in a contiguous output."""
    x = call.input
    unsqueezed = is_channels_last(x) and len(x) == 1 and x.stride(0) < x.numel()
    hit = call.mode == "bilinear" and x.dtype == torch.uint8 and unsqueezed
    return wrong_output(call, lambda y: y.movedim(1, -1).reshape(y.shape), when=hit)


@fault(
    "interpolate",
    kind="coordinates",
    witness="interpolate(f32[1,1,4,4], scale_factor=1.5)",
    source=GITHUB + "Oneflow-Inc/oneflow/pull/5347",
)
def nearest_fractional_scale_adds_half_pixel(call: Invocation) -> Any:
    """Half a pixel is added to the output position, which shows with a scale factor that is not whole."""
    hit = is_image_mode(call, "nearest") and any(scale % 1 for scale in _image_scales(call))
    return forward_with(call, when=hit, mode="nearest-exact")


@fault(
    "interpolate",
    kind="coordinates",
    witness="interpolate(f32[1,2,3,3], scale_factor=1.5, mode='bicubic')",
    source=GITHUB + "flagos-ai/FlagGems/issues/5216",
)
def bicubic_given_scale_ignored(call: Invocation) -> Any:
    """The sampling step comes from the two sizes, even where a scale factor was given."""
    plain = is_image_mode(call, "bicubic") and not call.align_corners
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

    hit = is_image_mode(call, "nearest", "bicubic") and call.input.shape[-1] > 4 * output_shape(call)[-1]
    return wrong_output(call, short, when=hit)
