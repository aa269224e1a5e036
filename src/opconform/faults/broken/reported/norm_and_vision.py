"""Reported faults in group norm, resizing, grid sampling and pixel shuffles."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.faults.broken.reported import GITHUB
from opconform.faults.broken.tricks import (
    TORCH_ISSUE,
    TORCH_PULL,
    fit,
    forward_with,
    gradient_with,
    is_channels_last,
    output_shape,
    wrong_gradient,
    wrong_output,
)
from opconform.faults.library import Invocation, fault


def _image_sizes(call: Invocation) -> Tensor:
    """In the grid's order, width first."""
    return torch.tensor(call.input.shape[:1:-1], dtype=torch.float64, device=call.input.device)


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
    "grid_sample",
    kind="ties",
    witness="grad(grid_sample(f32[1,1,5,5].uniform(4,5), f32[1,1,2,2].values(1,0.25), padding_mode='border', "
    "align_corners=True))",
    source=TORCH_ISSUE + "23925",
)
def grid_sample_dgrid_on_last_pixel_sees_zeros(call: Invocation) -> Any:
    """With border or reflection padding, the grid's gradient exactly on the last pixel is that of zero padding."""

    def as_if_zero_padded(right: Tensor, incoming: Tensor) -> Tensor:
        last = 1 if call.align_corners else 1 - 1 / _image_sizes(call)
        on_last = call.grid.detach().double() == last
        if not on_last.any():
            return right
        return torch.where(on_last, gradient_with(call, "grid", incoming, padding_mode="zeros"), right)

    hit = call.mode == "bilinear" and call.padding_mode != "zeros"
    return wrong_gradient(call, "grid", as_if_zero_padded, when=hit)


@fault(
    "grid_sample",
    kind="low-precision",
    witness="grid_sample(f16[1,1,192,192], f16[1,8,8,2], align_corners=False)",
    source=TORCH_ISSUE + "96429",
)
def grid_sample_f16_unaligned_coordinates_in_half(call: Invocation) -> Any:
    """Without aligned corners, the two-dimensional float16 kernel computes pixel coordinates in float16."""

    def rounded(grid: Tensor) -> Tensor:
        sizes = _image_sizes(call)
        pixels = (((grid + 1) * sizes.half() - 1) / 2).double()
        return torch.where(pixels.isfinite(), (2 * pixels + 1) / sizes - 1, grid)

    hit = call.input.dtype == torch.float16 and call.input.dim() == 4 and not call.align_corners
    return forward_with(call, when=hit, grid=rounded)


@fault(
    "pixel_unshuffle",
    kind="layout",
    witness="pixel_unshuffle(f32[1,2,2,2], 2)",
    source=GITHUB + "microsoft/onnxscript/issues/2891",
)
def pixel_unshuffle_uses_space_to_depth_order(call: Invocation) -> Any:
    """Output channels are ordered by the place in the block first, and by the input channel second."""

    def reordered(y: Tensor) -> Tensor:
        return y.reshape(*call.input.shape[:-2], -1, *y.shape[-2:]).transpose(-4, -3).reshape(y.shape)

    return wrong_output(call, reordered, when=call.input.dim() > 2 and call.input.shape[-3] > 1)
