"""Faults in `pixel_shuffle`, `pixel_unshuffle` and `channel_shuffle`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    backward_with,
    forward_with,
    has_tail,
    is_channels_last,
    output_shape,
    unwritten_output,
    wrong_gradient,
    wrong_output,
    zeroed,
)
from opconform.operators.variants import fault


@fault("pixel_shuffle", kind="layout", witness="pixel_shuffle(f32[1,8,2,3].channels_last, 2)")
def pixel_shuffle_channels_last_uses_depth_to_space_order(call: Invocation) -> Any:
    """The channels-last kernel takes the output channel for the fastest part of the input channel, not the slowest."""
    blocks = call.upscale_factor**2
    hit = call.input.dim() == 4 and is_channels_last(call.input)
    return forward_with(call, when=hit, input=lambda x: x.unflatten(1, (blocks, -1)).transpose(1, 2).flatten(1, 2))


@fault("pixel_shuffle", kind="integer", witness="pixel_shuffle(i64[1,4,2,2], 2)")
def pixel_shuffle_int64_moves_low_word_only(call: Invocation) -> Any:
    """Int64 elements are moved as int32."""
    return wrong_output(call, Tensor.int, when=call.input.dtype == torch.int64)


@fault("pixel_shuffle", kind="shape-path", witness="grad(pixel_shuffle(f32[2,3,4,2,2], 2))")
def pixel_shuffle_dx_extra_batch_axes_skipped(call: Invocation) -> Any:
    """With several batch axes, the backward pass covers only the last of them."""
    return wrong_gradient(call, "input", lambda dx, _: zeroed(dx, 0, 1), when=call.input.dim() > 4)


@fault("pixel_unshuffle", kind="parameters", witness="grad(pixel_unshuffle(f32[1,1,3,6], 3))")
def pixel_unshuffle_dx_large_factor_offsets_swapped(call: Invocation) -> Any:
    """The general backward kernel, for factors above 2, exchanges a pixel's row and column within its block."""
    factor = call.downscale_factor

    def swapped(g: Tensor) -> Tensor:
        return g.unflatten(-3, (-1, factor, factor)).transpose(-4, -3).flatten(-5, -3)

    return backward_with(call, "input", when=factor > 2, gradient=swapped)


@fault("pixel_unshuffle", kind="tail", witness="pixel_unshuffle(u8[1,1,4,38], 2)")
def pixel_unshuffle_byte_row_tail_unwritten(call: Invocation) -> Any:
    """One-byte elements are stored 16 at a time, and the rest of each row is never written."""
    width = output_shape(call)[-1]
    return unwritten_output(call, -1, width // 16 * 16, when=call.input.element_size() == 1 and has_tail(width, 16))


@fault("pixel_unshuffle", kind="validation", witness="rejects(pixel_unshuffle(f32[1,1,4,5], 2))")
def pixel_unshuffle_accepts_ragged_width(call: Invocation) -> Any:
    """A width that the factor does not divide is cropped instead of refused."""
    width, factor = call.input.shape[-1], call.downscale_factor
    return call.correct(input=call.input[..., : width - width % factor])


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


@fault("channel_shuffle", kind="parameters", witness="grad(channel_shuffle(f32[1,6,2], 2))")
def channel_shuffle_dx_shuffles_again(call: Invocation) -> Any:
    """The backward pass repeats the shuffle, instead of undoing it."""
    return backward_with(call, "input", when=True, groups=lambda groups: call.input.shape[1] // groups)


@fault("channel_shuffle", kind="tail", witness="channel_shuffle(f16[1,18,2,2].channels_last, 2)")
def channel_shuffle_interleaves_whole_vectors_only(call: Invocation) -> Any:
    """The channels-last kernel for two groups of halves interleaves eight channels at a time, and has no tail."""
    x = call.input
    hit = call.groups == 2 and x.element_size() == 2 and is_channels_last(x) and has_tail(x.shape[1], 16)
    return unwritten_output(call, 1, x.shape[1] // 16 * 16, when=hit)
