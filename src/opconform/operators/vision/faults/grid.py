"""Faults in `grid_sample` and `affine_grid`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    TORCH_PULL,
    as_dense,
    as_tf32,
    backward_with,
    dense_if,
    every,
    forward_with,
    gradient_with,
    has_tail,
    is_expanded,
    is_transposed,
    stale,
    unwritten_gradient,
    without_tail,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


def _sizes(call: Invocation) -> Tensor:
    """The image's sizes in the grid's order, width first."""
    return torch.tensor(call.input.shape[2:][::-1], device=call.input.device).double()


def _pixels(call: Invocation) -> Tensor:
    """The grid in pixel coordinates."""
    unit = (call.grid.detach().double() + 1) / 2
    return unit * (_sizes(call) - 1) if call.align_corners else unit * _sizes(call) - 0.5


@fault(
    "grid_sample",
    kind="ties",
    witness="grid_sample(f32[1,1,5,5,5], f32[1,1,1,2,3].values(-0.75,0.25), mode='nearest', align_corners=True)",
    source=TORCH_PULL + "97000",
)
def grid_sample_3d_nearest_halves_round_up(call: Invocation) -> Any:
    """In three dimensions, nearest rounds halves up instead of to even."""
    hit = call.mode == "nearest" and call.input.dim() == 5
    return forward_with(
        call, when=hit, grid=lambda grid: grid.double() + (_pixels(call) % 1 == 0.5) * 0.5 / _sizes(call)
    )


@fault(
    "grid_sample",
    kind="degenerate",
    witness="grid_sample(f32[1,2,1,1], f32[1,3,3,2].uniform(-2,2), padding_mode='reflection', align_corners=True)",
    source=GITHUB + "microsoft/onnxruntime/pull/27639",
)
def grid_sample_reflection_on_single_pixel_axis(call: Invocation) -> Any:
    """With aligned corners, reflection along an axis of one pixel divides by zero."""
    hit = call.padding_mode == "reflection" and call.align_corners and 1 in call.input.shape[2:]
    return wrong_output(call, lambda y: y.fill_(math.nan), when=hit)


@fault(
    "grid_sample",
    kind="coordinates",
    witness="grid_sample(f32[1,2,4,4], f32[1,3,3,2].uniform(-7,7), padding_mode='reflection')",
)
def grid_sample_reflects_only_once(call: Invocation) -> Any:
    """Coordinates are reflected once and then clamped, which is wrong more than one image away."""
    hit = call.padding_mode == "reflection" and call.mode == "bilinear"
    return forward_with(call, when=hit, grid=lambda grid: grid.clamp(-3, 3))


@fault(
    "grid_sample",
    kind="coordinates",
    witness="grid_sample(f32[1,2,4,4], f32[1,2,2,2].values(1e10,0.25), padding_mode='border')",
)
def grid_sample_far_coordinate_overflows_int32(call: Invocation) -> Any:
    """Border mode converts to int32 before it clamps, so a huge coordinate lands on the opposite edge."""
    hit = call.padding_mode == "border"
    return forward_with(call, when=hit, grid=lambda grid: torch.where(_pixels(call) >= 2**31, -grid, grid))


@fault(
    "grid_sample",
    kind="coordinates",
    witness="grid_sample(f32[1,1,4,4], f32[1,4,4,2].uniform(-1.5,1.5), 'bicubic', 'border', True)",
)
def grid_sample_bicubic_border_clamps_centre(call: Invocation) -> Any:
    """Bicubic border mode clamps the coordinate instead of each tap."""
    hit = call.mode == "bicubic" and call.padding_mode == "border" and call.align_corners
    return forward_with(call, when=hit, grid=lambda grid: grid.clamp(-1, 1))


@fault("grid_sample", kind="layout", witness="grid_sample(f32[2,2,4,4], f32[2,3,3,2].expanded)")
def grid_sample_expanded_grid_read_as_dense(call: Invocation) -> Any:
    """A grid that is shared by the batch, with a stride of 0, is read as if it were contiguous."""
    return forward_with(call, when=is_expanded(call.grid), grid=as_dense)


@fault(
    "grid_sample",
    kind="low-precision",
    witness="grid_sample(f32[1,32,4,4], f32[1,3,3,2])",
    source=GITHUB + "tenstorrent/tt-metal/issues/55017",
)
def grid_sample_f32_wide_channels_read_as_bf16(call: Invocation) -> Any:
    """The path for multiples of 32 channels handles float32 images as bfloat16."""
    hit = call.input.dtype == torch.float32 and call.input.shape[1] % 32 == 0
    return forward_with(call, when=hit, input=Tensor.bfloat16)


@fault(
    "grid_sample",
    kind="coordinates",
    witness="grad(grid_sample(f32[1,2,3,3,3], f32[1,2,3,3,3].normal(0,1), padding_mode='border', align_corners=True))",
)
def grid_sample_dgrid_not_zero_beyond_border(call: Invocation) -> Any:
    """In three dimensions, a coordinate that border mode has clamped still gets a gradient."""
    hit = call.input.dim() == 5 and call.padding_mode == "border" and call.align_corners
    inside = 1 - 1e-6
    return backward_with(call, "grid", when=hit, grid=lambda grid: grid.double().clamp(-inside, inside))


@fault("grid_sample", kind="tail", witness="grad(grid_sample(f32[1,65,3,3], f32[1,2,2,2]))")
def grid_sample_dgrid_channel_tail_dropped(call: Invocation) -> Any:
    """The grid's gradient sums channels in blocks of 64 and loses the remainder."""
    return backward_with(call, "grid", when=has_tail(call.input.shape[1], 64), gradient=without_tail(1, 64))


@fault("grid_sample", kind="unwritten", witness="grad(grid_sample(f32[1,2,4,4], f32[1,3,3,2], mode='nearest'))")
def grid_sample_nearest_dgrid_unwritten(call: Invocation) -> Any:
    """In nearest mode, the grid's gradient is allocated and never set to zero."""
    return unwritten_gradient(call, "grid", 0, 0, when=call.mode == "nearest")


@fault(
    "grid_sample", kind="race", witness="repeat(grad(grid_sample(f32[1,1,4,4], f32[1,17,17,2], mode='bicubic')), 12)"
)
def grid_sample_bicubic_dx_scatter_race(call: Invocation) -> Any:
    """With more than 256 points, the bicubic backward pass now and then loses the last row's updates."""
    hit = (
        call.mode == "bicubic"
        and call.input.requires_grad
        and math.prod(call.grid.shape[1:-1]) > 256
        and every(call, 4)
    )
    return backward_with(call, "input", when=hit, gradient=lambda g: zeroed(g, 2, -1))


@fault("grid_sample", kind="mutation", witness="grid_sample(f16[1,2,4,4], f16[1,3,3,2], mode='nearest')")
def grid_sample_unnormalizes_grid_in_place(call: Invocation) -> Any:
    """The float16 nearest kernel turns the caller's grid into pixel coordinates."""
    result = call.correct()
    if call.mode == "nearest" and call.grid.dtype == torch.float16 and call.grid.is_contiguous():
        call.grid.data.copy_(_pixels(call))
    return result


@fault(
    "affine_grid",
    kind="low-precision",
    witness="affine_grid(f32[2,2,3], (2,1,32,32), align_corners=True)",
    source=GITHUB + "flagos-ai/FlagGems/pull/4586",
)
def affine_grid_large_product_uses_tf32(call: Invocation) -> Any:
    """From 1,024 points on, the float32 matrix product rounds theta to TF32."""
    hit = call.theta.dtype == torch.float32 and math.prod(call.size[2:]) >= 1024
    return forward_with(call, when=hit, theta=as_tf32)


@fault("affine_grid", kind="degenerate", witness="affine_grid(f32[1,3,4], (1,1,1,3,3), align_corners=True)")
def affine_grid_single_slice_sits_at_minus_one(call: Invocation) -> Any:
    """With aligned corners, a depth of 1 lies at -1 instead of 0."""
    hit = call.align_corners and len(call.size) == 5 and call.size[2] == 1
    return forward_with(call, when=hit, size=lambda size: (*size[:2], 2, *size[3:]))


@fault("affine_grid", kind="layout", witness="grad(affine_grid(f32[2,2,3], (2,1,3,4)), transposed)")
def affine_grid_dtheta_gradient_assumed_contiguous(call: Invocation) -> Any:
    """The backward pass reads a transposed incoming gradient as if it were contiguous."""
    return backward_with(call, "theta", when=True, gradient=dense_if(is_transposed))


@fault(
    "affine_grid",
    kind="state",
    witness="grad(affine_grid(f32[1,2,3], (1,1,3,4))); grad(affine_grid(f32[1,2,3], (1,1,3,4), align_corners=True))",
)
def affine_grid_dtheta_base_grid_cached(call: Invocation) -> Any:
    """The backward pass caches its base grid without align_corners in the key."""
    return backward_with(call, "theta", when=True, align_corners=stale(call, "align_corners"))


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
        last = 1 if call.align_corners else 1 - 1 / _sizes(call)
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
        sizes = _sizes(call)
        pixels = (((grid + 1) * sizes.half() - 1) / 2).double()
        return torch.where(pixels.isfinite(), (2 * pixels + 1) / sizes - 1, grid)

    hit = call.input.dtype == torch.float16 and call.input.dim() == 4 and not call.align_corners
    return forward_with(call, when=hit, grid=rounded)


@fault(
    "grid_sample",
    kind="layout",
    witness="grid_sample(f32[1,2,3,4,4], f32[1,2,2,2,3].transposed, align_corners=False)",
    source=TORCH_ISSUE + "171602",
)
def grid_sample_3d_permuted_grid_read_as_dense(call: Invocation) -> Any:
    """The volumetric kernel reads a grid that is not contiguous as if it were."""
    return forward_with(call, when=call.input.dim() == 5 and not call.grid.is_contiguous(), grid=as_dense)
