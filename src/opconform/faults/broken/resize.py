"""Faults in `interpolate` and its older names."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.faults.broken.tricks import (
    TORCH_ISSUE,
    TORCH_PULL,
    aligned_down,
    backward_with,
    forward_with,
    has_tail,
    is_channels_last,
    output_shape,
    output_with,
    read_as_channels_last,
    stale,
    unwritten_output,
    without_tail,
    wrapped,
    wrong_output,
)
from opconform.faults.library import Invocation, fault


def _scale_is_used(call: Invocation) -> bool:
    return call.scale_factor is not None and not call.args.get("recompute_scale_factor")


def _by_size(call: Invocation) -> dict[str, Any]:
    """The changes that make coordinates follow the two sizes instead of scale_factor."""
    return {"size": output_shape(call)[2:], "scale_factor": None}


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
    source="https://github.com/ml-explore/mlx/issues/2186",
)
def nearest_fractional_scale_recomputed(call: Invocation) -> Any:
    """Two-dimensional nearest resizing takes its scale from the sizes instead of scale_factor."""
    hit = call.mode == "nearest" and call.input.dim() == 4 and _scale_is_used(call)
    return forward_with(call, when=hit, **_by_size(call))


@fault(
    "interpolate", kind="coordinates", witness="grad(interpolate(f32[1,2,3,3,3], scale_factor=1.5, mode='trilinear'))"
)
def trilinear_dx_scale_recomputed(call: Invocation) -> Any:
    """The trilinear backward pass takes its scale from the sizes instead of scale_factor."""
    return backward_with(call, "input", when=call.mode == "trilinear" and _scale_is_used(call), **_by_size(call))


@fault(
    "interpolate", kind="coordinates", witness="grad(interpolate(f32[1,2,4,5,7], size=(3,3,4), mode='nearest-exact'))"
)
def nearest_exact_dx_uses_legacy_nearest(call: Invocation) -> Any:
    """The three-dimensional backward pass of nearest-exact is that of nearest."""
    return backward_with(call, "input", when=call.mode == "nearest-exact" and call.input.dim() == 5, mode="nearest")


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

    hit = call.mode == "nearest-exact" and call.input.dim() == 3 and not _scale_is_used(call)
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
    source="https://github.com/microsoft/onnxruntime/issues/25264",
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
    kind="parameters",
    witness="grad(interpolate(f32[1,1,8,8], size=5, mode='bicubic', align_corners=True))",
)
def bicubic_dx_align_corners_dropped_when_shrinking(call: Invocation) -> Any:
    """The bicubic backward kernel for shrinking does not receive align_corners."""
    hit = call.mode == "bicubic" and call.align_corners and math.prod(output_shape(call)) < call.input.numel()
    return backward_with(call, "input", when=hit, align_corners=False)


@fault(
    "interpolate",
    kind="degenerate",
    witness="interpolate(f32[1,2,4,4], size=(1,3), mode='bilinear', align_corners=True)",
)
def bilinear_aligned_single_row_divides_by_zero(call: Invocation) -> Any:
    """With aligned corners and one output row, the bilinear scale is a division by zero."""
    hit = call.mode == "bilinear" and call.align_corners and output_shape(call)[-2] == 1
    return wrong_output(call, lambda y: y.double().fill_(math.nan), when=hit and call.input.is_floating_point())


@fault("interpolate", kind="shape-path", witness="grad(interpolate(f32[1,2,3,3], size=5, mode='area'))")
def area_dx_uneven_windows_use_nearest(call: Invocation) -> Any:
    """When area resizing enlarges, its backward pass is that of nearest, which is right only for whole factors."""
    grows = all(count >= size for size, count in zip(call.input.shape[2:], output_shape(call)[2:]))
    return backward_with(call, "input", when=call.mode == "area" and grows, mode="nearest")


@fault(
    "interpolate",
    kind="state",
    witness="interpolate(f32[1,1,4,4], size=7, mode='bilinear'); "
    "interpolate(f32[1,1,4,4], size=7, mode='bilinear', align_corners=True)",
)
def bilinear_weight_table_ignores_align_corners(call: Invocation) -> Any:
    """The cached table of bilinear weights is keyed without align_corners."""
    return call.correct(align_corners=stale(call, "align_corners")) if call.mode == "bilinear" else call.correct()


@fault("interpolate", kind="size-16bit", witness="grad(interpolate(f32[1,1,33000], scale_factor=2, mode='linear'))")
def linear_dx_output_position_wraps(call: Invocation) -> Any:
    """The linear backward pass holds the output position in 16 bits."""
    hit = call.mode == "linear" and output_shape(call)[-1] > 2**16
    return backward_with(call, "input", when=hit, gradient=wrapped(-1, 2**16))


@fault("interpolate", kind="validation", witness="rejects(interpolate(f32[1,2,4,4], size=6, align_corners=True))")
def nearest_accepts_align_corners(call: Invocation) -> Any:
    """align_corners is accepted with nearest, which has no such option."""
    return call.correct(align_corners=None) if call.mode == "nearest" else call.correct()


@fault("upsample", kind="layout", witness="upsample(f32[1,2,3,3,3].offset, size=4, mode='trilinear')")
def upsample_trilinear_input_assumed_aligned(call: Invocation) -> Any:
    """Trilinear vector loads start at the 16-byte boundary before the input."""
    return forward_with(call, when=call.mode == "trilinear" and call.input.storage_offset(), input=aligned_down)


@fault("upsample_nearest", kind="shape-path", witness="grad(upsample_nearest(f32[1,2,2,2], size=(2,20)))")
def upsample_nearest_dx_gather_limit(call: Invocation) -> Any:
    """The backward pass gathers at most 8 columns for each input pixel."""
    size, count = call.input.shape[-1], output_shape(call)[-1]

    def first_eight(g: Tensor) -> Tensor:
        position = torch.arange(count, device=g.device)
        return g * (position - (position * size // count * count + size - 1) // size < 8)

    return backward_with(call, "input", when=count > 8 * size, gradient=first_eight)


@fault("upsample_bilinear", kind="npu-format", witness="upsample_bilinear(f32[1,2,4,4].nc1hwc0, size=7)")
def upsample_bilinear_nc1hwc0_corners_not_aligned(call: Invocation) -> Any:
    """The NC1HWC0 kernel uses half-pixel centres instead of aligned corners."""
    hit = call.npu_format() == "nc1hwc0" and call.input.is_floating_point()
    return wrong_output(call, lambda y: F.interpolate(call.input.double(), y.shape[2:], mode="bilinear"), when=hit)


@fault("upsample_bilinear", kind="tail", witness="grad(upsample_bilinear(f32[1,9,3,3].channels_last, size=5))")
def upsample_bilinear_dx_channel_tail_dropped(call: Invocation) -> Any:
    """The channels-last backward kernel handles vectors of 8 channels and loses the remainder."""
    hit = is_channels_last(call.input) and has_tail(call.input.shape[1], 8)
    return backward_with(call, "input", when=hit, gradient=without_tail(1, 8))
