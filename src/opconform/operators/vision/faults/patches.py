"""Faults in `unfold` and `fold`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    as_dense,
    backward_summed_in_half,
    backward_with,
    forward_with,
    is_channels_last,
    is_transposed,
    output_with,
    unwritten_output,
    wrapped,
    wrong_output,
)
from opconform.operators.variants import fault


@fault("unfold", kind="layout", witness="unfold(f32[1,2,3,3].channels_last, 2)")
def unfold_channels_last_puts_channels_innermost(call: Invocation) -> Any:
    """The channels-last kernel orders each column by tap and then by channel."""
    hit = call.input.dim() == 4 and is_channels_last(call.input)
    return wrong_output(
        call, lambda y: y.unflatten(1, (call.input.shape[1], -1)).transpose(1, 2).flatten(1, 2), when=hit
    )


@fault("unfold", kind="size-16bit", witness="unfold(f32[1,1,257,259], 1)")
def unfold_window_index_wraps(call: Invocation) -> Any:
    """The window's index is kept in 16 bits."""
    return wrong_output(call, wrapped(-1, 2**16), when=True)


@fault("unfold", kind="parameters", witness="grad(unfold(f32[1,1,5,7], 2, dilation=(1,2)))")
def unfold_dx_takes_one_dilation_for_both_axes(call: Invocation) -> Any:
    """The backward pass uses the smaller dilation along both axes."""
    dilation = call.each("dilation", 2)
    return backward_with(call, "input", when=dilation[0] != dilation[1], dilation=min(dilation))


@fault("unfold", kind="low-precision", witness="grad(unfold(f16[1,1,12,12], 5))")
def unfold_dx_summed_in_half(call: Invocation) -> Any:
    """The overlaps of the gradient are added up in half precision."""
    return backward_summed_in_half(call, "input", -2, when=call.input.dtype in HALVES)


@fault(
    "fold",
    kind="parameters",
    witness="fold(f32[1,4,9], 2, 2, padding=1)",
    source=GITHUB + "f-dangel/unfoldNd/issues/30",
)
def fold_padding_lands_on_the_first_pixel(call: Invocation) -> Any:
    """What belongs to the padding is added to each plane's first pixel."""

    def with_padding(y: Tensor) -> Tensor:
        y[..., 0, 0] += call.input.reshape(*y.shape[:-2], -1).sum(-1) - y.sum((-2, -1))
        return y

    return wrong_output(call, with_padding, when=any(call.each("padding", 2)) and call.input.is_floating_point())


@fault("fold", kind="unwritten", witness="fold(f32[1,4,4], 5, 2, stride=2)")
def fold_leaves_uncovered_rows_unwritten(call: Invocation) -> Any:
    """Where the patches tile the image, the output is not cleared first, though rows may be left over."""
    kernel, height = call.each("kernel_size", 2), call.each("output_size", 2)[0]
    tiles = (call.each("stride", 2), call.each("padding", 2), call.each("dilation", 2)) == (kernel, (0, 0), (1, 1))
    return unwritten_output(call, -2, height // kernel[0] * kernel[0], when=tiles and height % kernel[0])


@fault("fold", kind="layout", witness="fold(f32[1,4,6].transposed, (3,4), 2)")
def fold_transposed_columns_read_as_dense(call: Invocation) -> Any:
    """Columns that a transformer left transposed are read as if they were contiguous."""
    return forward_with(call, when=is_transposed(call.input), input=as_dense)


@fault("fold", kind="low-precision", witness="fold(bf16[1,9,64], 8, 3, padding=1)")
def fold_overlaps_added_in_half(call: Invocation) -> Any:
    """The even and the odd windows are added to the half output in two passes."""

    def in_two_passes(y: Tensor) -> Tensor:
        is_odd = torch.arange(call.input.shape[-1]) % 2 == 1
        even, odd = (output_with(call, input=call.input.masked_fill(mask, 0)) for mask in (is_odd, ~is_odd))
        return even.to(y.dtype) + odd

    return wrong_output(call, in_two_passes, when=call.input.dtype in HALVES)
