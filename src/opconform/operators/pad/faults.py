"""Faulty padding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    TORCH_PULL,
    backward_summed_in_half,
    backward_with,
    dense_if,
    extent,
    forward_with,
    is_channels_last,
    output_with,
    read_as_channels_last,
    stale,
    unwritten_gradient,
    unwritten_output,
    wrapped,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


@fault(
    "pad",
    kind="layout",
    witness="pad(f32[2,3,5,6].channels_last, (1,2,2,1), mode='reflect')",
    source=TORCH_PULL + "179837",
)
def pad_reflect_channels_last_written_as_contiguous(call: Invocation) -> Any:
    """Reflection allocates a channels-last output and writes it as if it were contiguous."""
    hit = call.mode == "reflect" and call.input.dim() == 4 and is_channels_last(call.input)
    return wrong_output(call, read_as_channels_last, when=hit)


@fault("pad", kind="size-16bit", witness="pad(f32[1,1,2,2,33000], (0,0,0,0,1,0))", source=TORCH_ISSUE + "194922")
def pad_depth_plane_size_in_uint16(call: Invocation) -> Any:
    """When the depth of a 5-D tensor gets constant padding, the offset within a plane wraps at 65,536."""
    x = call.input
    hit = call.mode == "constant" and x.dim() == 5 and any(call.pad[4:6]) and x.shape[3] * x.shape[4] > 2**16
    return forward_with(call, when=hit, input=lambda x: wrapped(-1, 2**16)(x.flatten(-2)).view(x.shape))


@fault(
    "pad", kind="size-16bit", witness="grad(pad(f32[65600,1,2], (1,1), mode='replicate'))", source=TORCH_PULL + "152094"
)
def pad_replicate_dx_batch_grid_limit(call: Invocation) -> Any:
    """Replication's gradient is zero from the 65,537th sample on."""
    hit = call.mode == "replicate" and len(call.input) > 2**16
    return wrong_gradient(call, "input", lambda dx, _: zeroed(dx, 0, 2**16), when=hit)


@fault("pad", kind="size-16bit", witness="pad(f32[1,65540,3], (1,1), mode='reflect')", source=TORCH_ISSUE + "165861")
def pad_reflect_channel_index_wraps(call: Invocation) -> Any:
    """One-dimensional reflection holds the channel in 16 bits."""
    hit = call.mode == "reflect" and len(call.pad) == 2 and call.input.shape[-2] > 2**16
    return forward_with(call, when=hit, input=wrapped(-2, 2**16))


@fault("pad", kind="degenerate", witness="pad(f32[1,1], (1,0,0,2), value=0.25)", source=TORCH_ISSUE + "145372")
def pad_one_element_fills_with_itself(call: Invocation) -> Any:
    """A one-element input is taken for a scalar and fills the whole output."""
    hit = call.mode == "constant" and call.input.numel() == 1
    return wrong_output(call, lambda y: y.copy_(call.input.reshape(())), when=hit)


@fault("pad", kind="parameters", witness="pad(f32[1,2,3,3,3], (1,1,0,0,1,1), mode='circular')")
def pad_circular_corners_not_filled(call: Invocation) -> Any:
    """Three-dimensional circular padding copies the front slices before their columns have been wrapped."""

    def without_corners(y: Tensor) -> Tensor:
        y[..., : call.pad[4], :, : call.pad[0]] = 0
        return y

    hit = call.mode == "circular" and len(call.pad) == 6 and min(call.pad[0], call.pad[4]) > 0
    return wrong_output(call, without_corners, when=hit)


@fault("pad", kind="parameters", witness="pad(f32[1,2,4,6], (-2,1,1,1), mode='replicate')")
def pad_replicate_negative_start_not_skipped(call: Invocation) -> Any:
    """Two-dimensional replication crops at the end when it is asked to crop at the start."""
    hit = call.mode == "replicate" and len(call.pad) == 4 and call.pad[0] < 0
    return forward_with(call, when=hit, pad=lambda pad: (0, pad[0] + pad[1], *pad[2:]))


@fault("pad", kind="shape-path", witness="grad(pad(f32[1,2,5], (3,3), mode='reflect'))")
def pad_reflect_dx_overlapping_mirrors_overwrite(call: Invocation) -> Any:
    """Where both mirrors of a row reach the same element, its gradient keeps only one of them."""
    size = call.input.shape[-1] if call.input.dim() else 0
    hit = call.mode == "reflect" and len(call.pad) == 2 and min(call.pad) > 0 and sum(call.pad) >= size - 1
    return backward_with(call, "input", when=hit, gradient=lambda g: zeroed(g, -1, 0, sum(call.pad) - size + 2))


@fault("pad", kind="layout", witness="grad(pad(f32[1,2,4,4], (1,1,1,1), mode='circular'), strided)")
def pad_circular_dx_strided_gradient(call: Invocation) -> Any:
    """Circular padding's backward pass assumes that the incoming gradient has no gaps."""
    return backward_with(
        call, "input", when=call.mode == "circular", gradient=dense_if(lambda g: extent(g) > g.numel())
    )


@fault("pad", kind="low-precision", witness="grad(pad(bf16[4,8,3], (40,40), mode='replicate'))")
def pad_replicate_bf16_dx_accumulates_in_half(call: Invocation) -> Any:
    """In bfloat16, the gradients of a wide replicated border are summed in bfloat16."""
    hit = call.mode == "replicate" and call.input.dtype == torch.bfloat16 and max(call.pad[:2]) > 8
    return backward_summed_in_half(call, "input", -1, when=hit)


@fault("pad", kind="special-values", witness="pad(f16[2,8].values(1,3e-5,-2e-6), (1,1))")
def pad_constant_f16_flushes_subnormals(call: Invocation) -> Any:
    """Constant padding copies float16 through an arithmetic unit that flushes subnormals to zero."""
    hit = call.mode == "constant" and call.input.dtype == torch.float16
    return wrong_output(call, lambda y: torch.where(y.abs() < torch.finfo(y.dtype).tiny, y * 0, y), when=hit)


@fault("pad", kind="state", witness="pad(f32[2,4], (1,1), value=1); pad(f32[2,4], (1,1), value=2)")
def pad_output_buffer_border_kept(call: Invocation) -> Any:
    """The last output buffer is reused for equal shapes, and its border is not filled again."""
    return call.correct(value=stale(call, "value"))


@fault("pad", kind="validation", witness="rejects(pad(f32[1,2,4], (4,0), mode='reflect'))")
def pad_accepts_reflection_as_wide_as_input(call: Invocation) -> Any:
    """The check that a reflection is narrower than the row is off by one."""
    if call.mode == "reflect" and call.input.shape[-1] in call.pad[:2]:
        return call.correct(mode="replicate")
    return call.correct()


@fault(
    "constant_pad_nd",
    kind="integer",
    witness="constant_pad_nd(i64[3].ints(0,9), (0,1), 9007199254740995)",
    source=TORCH_ISSUE + "170798",
)
def constant_pad_nd_int64_fill_through_double(call: Invocation) -> Any:
    """An int64 fill passes through a double, which rounds it above 2^53."""
    hit = call.input.dtype == torch.int64 and isinstance(call.value, int)
    return forward_with(call, when=hit, value=lambda value: min(int(float(value)), 2**63 - 1))


@fault("constant_pad_nd", kind="degenerate", witness="constant_pad_nd(f32[3,4], ())", source=TORCH_ISSUE + "161066")
def constant_pad_nd_empty_list_unwritten(call: Invocation) -> Any:
    """With an empty list of pads, the output is allocated and never written."""
    return unwritten_output(call, 0, 0, when=not call.pad and call.input.dim())


@fault("constant_pad_nd", kind="degenerate", witness="constant_pad_nd(f32[5], (1,2))", source=TORCH_PULL + "83745")
def constant_pad_nd_rank_one_sides_swapped(call: Invocation) -> Any:
    """For a vector, the two pads are exchanged."""
    return forward_with(call, when=call.input.dim() == 1, pad=lambda pad: pad[::-1])


@fault("constant_pad_nd", kind="mutation", witness="constant_pad_nd(f32[5], (0,2), 1)")
def constant_pad_nd_fill_written_past_input(call: Invocation) -> Any:
    """A single row that is padded only at its end is extended where it lies, beyond the input's last element."""
    result, x = call.correct(), call.input
    if len(call.pad) == 2 and call.pad[0] == 0 < call.pad[1] and x.is_contiguous() and 0 < x.numel() == x.shape[-1]:
        end = x.storage_offset() + x.numel()
        if x.untyped_storage().nbytes() > end * x.element_size():
            x.data.as_strided((1,), (1,), end).copy_(result.detach().flatten()[-1:])
    return result


@fault("constant_pad_nd", kind="unwritten", witness="grad(constant_pad_nd(f32[3,8], (1,-3)))")
def constant_pad_nd_dx_cropped_end_unwritten(call: Invocation) -> Any:
    """Columns that a negative pad crops from the end get no zeros in the gradient."""
    kept = call.input.shape[-1] + call.pad[1] if call.pad else 0
    return unwritten_gradient(call, "input", -1, kept, when=kept > 0 and call.pad[1] < 0)


@fault(
    "pad",
    kind="shape-path",
    witness="pad(f32[1,3,4], (0,0,1,0), mode='reflect')",
    source=GITHUB + "microsoft/onnxruntime/issues/6442",
)
def pad_reflect_merges_unpadded_last_axis(call: Invocation) -> Any:
    """An unpadded last axis is merged with the one before, so that reflected rows run backwards."""

    def merged(y: Tensor) -> Tensor:
        (top, bottom), (height, width) = call.pad[2:4], call.input.shape[-2:]
        place, last = torch.arange(-top * width, (height + bottom) * width, device=y.device).abs(), height * width - 1
        return y.narrow(-2, top, height).flatten(-2)[..., last - (last - place).abs()].reshape(y.shape)

    rows_only = len(call.pad) >= 4 and not any(call.pad[:2]) and min(call.pad[2:4]) >= 0 and any(call.pad[2:4])
    return wrong_output(call, merged, when=call.mode == "reflect" and rows_only)


@fault("pad", kind="degenerate", witness="pad(f32[1,1,5,5], (1,0,0,0), mode='circular')", source=TORCH_ISSUE + "24504")
def pad_circular_start_dropped_without_end(call: Invocation) -> Any:
    """Circular padding leaves an axis unpadded if the amount at its end is 0."""
    sides = enumerate(zip(call.pad[::2], call.pad[1::2]))
    dropped = [(-1 - position, before) for position, (before, after) in sides if before > 0 and after == 0]

    def unpadded(y: Tensor) -> Tensor:
        for axis, before in dropped:
            y = y.narrow(axis, before, y.shape[axis] - before)
        return y

    return wrong_output(call, unpadded, when=call.mode == "circular" and dropped)


@fault(
    "pad",
    kind="shape-path",
    witness="grad(pad(f32[1,1,4,3], (1,1,1,1), mode='reflect'))",
    source=GITHUB + "intel/torch-xpu-ops/pull/2901",
)
def pad_reflect_dx_shared_column_gets_one_corner(call: Invocation) -> Any:
    """In two dimensions, a column mirrored on both sides gets the gradient of the left corners only."""

    def without_right_corners(g: Tensor) -> Tensor:
        left, _, top, _ = call.pad
        height, width = call.input.shape[-2:]
        row = torch.arange(g.shape[-2], device=g.device)[:, None] - top
        column = torch.arange(g.shape[-1], device=g.device) - left
        mirrored = 2 * (width - 1) - column
        return g.masked_fill(
            ((row < 0) | (row >= height)) & (column >= width) & (mirrored >= 1) & (mirrored <= left), 0
        )

    planar = call.mode == "reflect" and len(call.pad) == 4 and min(call.pad) >= 0
    hit = planar and sum(call.pad[:2]) >= call.input.shape[-1] - 1
    return backward_with(call, "input", when=hit, gradient=without_right_corners)


@fault(
    "pad",
    "constant_pad_nd",
    kind="parameters",
    witness="pad(f32[2,6], (-1,0))",
    source=GITHUB + "microsoft/onnxruntime/pull/2550",
)
def pad_constant_crop_starts_before_input(call: Invocation) -> Any:
    """A negative amount at the start moves the first read backwards instead of forwards."""
    shifts = {-1 - index: -2 * amount for index, amount in enumerate(call.pad[::2]) if amount < 0}

    def early(x: Tensor) -> Tensor:
        for axis, shift in shifts.items():
            x = zeroed(x.roll(shift, axis), axis, 0, shift)
        return x

    return forward_with(call, when=call.args.get("mode", "constant") == "constant" and shifts, input=early)


@fault(
    "pad",
    kind="parameters",
    witness="pad(f32[1,3,4,4], (0,0,-1,-1), mode='circular')",
    source=TORCH_PULL + "39273",
)
def pad_circular_negative_amount_does_not_crop(call: Invocation) -> Any:
    """A negative amount of circular padding does not make the tensor smaller."""
    uncropped = tuple(max(amount, 0) for amount in call.pad)
    hit = call.mode == "circular" and uncropped != tuple(call.pad)
    return wrong_output(call, lambda _: output_with(call, pad=uncropped), when=hit)
