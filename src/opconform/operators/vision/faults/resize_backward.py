"""Faults in the backward pass of `interpolate` and its older names."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    backward_with,
    has_tail,
    is_channels_last,
    output_shape,
    without_tail,
    wrapped,
    wrong_gradient,
)
from opconform.operators.variants import fault
from opconform.operators.vision.faults.common import by_size, is_image_mode, scale_is_used


@fault(
    "interpolate", kind="coordinates", witness="grad(interpolate(f32[1,2,3,3,3], scale_factor=1.5, mode='trilinear'))"
)
def trilinear_dx_scale_recomputed(call: Invocation) -> Any:
    """The trilinear backward pass takes its scale from the sizes instead of scale_factor."""
    return backward_with(call, "input", when=call.mode == "trilinear" and scale_is_used(call), **by_size(call))


@fault(
    "interpolate", kind="coordinates", witness="grad(interpolate(f32[1,2,4,5,7], size=(3,3,4), mode='nearest-exact'))"
)
def nearest_exact_dx_uses_legacy_nearest(call: Invocation) -> Any:
    """The three-dimensional backward pass of nearest-exact is that of nearest."""
    return backward_with(call, "input", when=call.mode == "nearest-exact" and call.input.dim() == 5, mode="nearest")


@fault(
    "interpolate",
    kind="parameters",
    witness="grad(interpolate(f32[1,1,8,8], size=5, mode='bicubic', align_corners=True))",
)
def bicubic_dx_align_corners_dropped_when_shrinking(call: Invocation) -> Any:
    """The bicubic backward kernel for shrinking does not receive align_corners."""
    hit = call.mode == "bicubic" and call.align_corners and math.prod(output_shape(call)) < call.input.numel()
    return backward_with(call, "input", when=hit, align_corners=False)


@fault("interpolate", kind="shape-path", witness="grad(interpolate(f32[1,2,3,3], size=5, mode='area'))")
def area_dx_uneven_windows_use_nearest(call: Invocation) -> Any:
    """When area resizing enlarges, its backward pass is that of nearest, which is right only for whole factors."""
    grows = all(count >= size for size, count in zip(call.input.shape[2:], output_shape(call)[2:]))
    return backward_with(call, "input", when=call.mode == "area" and grows, mode="nearest")


@fault("interpolate", kind="size-16bit", witness="grad(interpolate(f32[1,1,33000], scale_factor=2, mode='linear'))")
def linear_dx_output_position_wraps(call: Invocation) -> Any:
    """The linear backward pass holds the output position in 16 bits."""
    hit = call.mode == "linear" and output_shape(call)[-1] > 2**16
    return backward_with(call, "input", when=hit, gradient=wrapped(-1, 2**16))


@fault("upsample_nearest", kind="shape-path", witness="grad(upsample_nearest(f32[1,2,2,2], size=(2,20)))")
def upsample_nearest_dx_gather_limit(call: Invocation) -> Any:
    """The backward pass gathers at most 8 columns for each input pixel."""
    size, count = call.input.shape[-1], output_shape(call)[-1]

    def first_eight(g: Tensor) -> Tensor:
        position = torch.arange(count, device=g.device)
        return g * (position - (position * size // count * count + size - 1) // size < 8)

    return backward_with(call, "input", when=count > 8 * size, gradient=first_eight)


@fault("upsample_bilinear", kind="tail", witness="grad(upsample_bilinear(f32[1,9,3,3].channels_last, size=5))")
def upsample_bilinear_dx_channel_tail_dropped(call: Invocation) -> Any:
    """The channels-last backward kernel handles vectors of 8 channels and loses the remainder."""
    hit = is_channels_last(call.input) and has_tail(call.input.shape[1], 8)
    return backward_with(call, "input", when=hit, gradient=without_tail(1, 8))


@fault(
    "interpolate",
    kind="coordinates",
    witness="grad(interpolate(f32[1,1,2], size=10, mode='linear', align_corners=True))",
    source=GITHUB + "flagos-ai/FlagGems/issues/5218",
)
def linear_aligned_dx_window_too_short(call: Invocation) -> Any:
    """The linear backward pass sizes its search window from the plain ratio, which aligned corners can outgrow."""
    if call.mode != "linear" or not call.align_corners or call.input.dim() != 3 or call.input.shape[-1] < 2:
        return call.correct()
    size, count = call.input.shape[-1], output_shape(call)[-1]
    stretch, reach = (count - 1) / (size - 1), math.ceil(count / size) + 2

    def gathered(right: Tensor, incoming: Tensor) -> Tensor:
        place = torch.arange(count, dtype=torch.float64, device=right.device) / stretch
        left, total = place.long().clamp(max=size - 2), torch.zeros_like(right, dtype=torch.float64)
        for pixel in (left, left + 1):
            distance = (place - pixel).abs()
            total.index_add_(-1, pixel, incoming * (1 - distance) * (distance * stretch < reach + 0.5))
        return total

    return wrong_gradient(call, "input", gathered, when=stretch > reach + 1)


@fault(
    "interpolate",
    kind="coordinates",
    witness="grad(interpolate(f32[1,1,4,4], scale_factor=0.25))",
    source=TORCH_ISSUE + "38985",
)
def nearest_shrinking_dx_goes_to_last_pixel(call: Invocation) -> Any:
    """When nearest shrinks an image, the gradient goes to the last pixel of each cell instead of the first."""

    def to_last_pixels(right: Tensor, incoming: Tensor) -> Tensor:
        rows, columns = (
            (torch.arange(1, count + 1, device=right.device) * size - 1) // count
            for size, count in zip(right.shape[2:], incoming.shape[2:])
        )
        right.zero_()[..., rows[:, None], columns] = incoming.to(right.dtype)
        return right

    growth = [count - size for size, count in zip(call.input.shape[2:], output_shape(call)[2:])]
    hit = call.mode == "nearest" and call.input.dim() == 4 and max(growth) <= 0 and any(growth)
    return wrong_gradient(call, "input", to_last_pixels, when=hit)


@fault(
    "interpolate",
    kind="coordinates",
    witness="grad(interpolate(f32[1,1,4,3], (8,6), mode='bilinear'))",
    source=GITHUB + "intel/torch-xpu-ops/issues/4322",
)
def bilinear_dx_column_offset_by_height(call: Invocation) -> Any:
    """The unaligned enlarging backward kernel finds a column by subtracting the input's height, not its width."""
    if not is_image_mode(call, "bilinear") or call.align_corners:
        return call.correct()
    (height, width), (rows, columns) = call.input.shape[2:], output_shape(call)[-2:]

    def shifted(dy: Tensor) -> Tensor:
        read = torch.arange(dy.shape[-1], device=dy.device) + (width - height) // (2 * width)
        return dy.index_select(-1, read.clamp(min=0))

    return backward_with(call, "input", when=width < height < rows and width < columns, gradient=shifted)
