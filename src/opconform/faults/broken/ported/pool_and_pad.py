"""Faults of pooling and padding."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.faults.broken.reported import GITHUB, spelled_out
from opconform.faults.broken.tricks import (
    TORCH_PULL,
    backward_with,
    dense_if,
    forward_with,
    output_shape,
    output_with,
    unwritten_gradient,
    wrong_indices,
    wrong_output,
    zeroed,
)
from opconform.faults.library import Invocation, fault


@fault(
    "avg_pool2d",
    kind="ceil-mode",
    witness="grad(avg_pool2d(f32[1,1,1,5], (1,2), ceil_mode=True))",
    source=GITHUB + "tracel-ai/burn/issues/5604",
)
def avg_pool2d_dx_overhang_divided_by_whole_kernel(call: Invocation) -> Any:
    """When padding counts, the backward pass divides a window that overhangs by the whole kernel's size."""
    hit = call.ceil_mode and call.count_include_pad and call.divisor_override is None
    return backward_with(call, "input", when=hit, divisor_override=math.prod(spelled_out(call, "kernel_size", 2)))


@fault(
    "avg_pool1d",
    kind="unwritten",
    witness="grad(avg_pool1d(f32[1,2,6], 3, 1))",
    source=GITHUB + "tracel-ai/burn/issues/5296",
)
def avg_pool1d_dx_even_channels_unwritten(call: Invocation) -> Any:
    """With an even number of channels, the backward pass never writes its result."""
    return unwritten_gradient(call, "input", 0, 0, when=call.input.shape[-2] % 2 == 0)


@fault(
    "avg_pool2d",
    "avg_pool3d",
    kind="parameters",
    witness="avg_pool2d(f32[1,1,4,4], 3, 1, (1,0))",
    source=GITHUB + "microsoft/onnxruntime/pull/27375",
)
def avg_pool_divisor_ends_at_other_axis_padding(call: Invocation) -> Any:
    """When padding counts, the first two axes each end their windows by the other's padding to find the divisor."""
    rank = int(call.op[-2])
    kernel, pads = spelled_out(call, "kernel_size", rank), spelled_out(call, "padding", rank)
    strides = spelled_out(call, "stride", rank) if call.stride else kernel

    def rescaled(y: Tensor) -> Tensor:
        y = y.double()
        for index in range(rank - 1):
            axis = index - rank
            starts = torch.arange(y.shape[axis], device=y.device, dtype=y.dtype) * strides[index] - pads[index]
            room = call.input.shape[axis] - starts
            right, wrong = ((room + pad).clamp(1, kernel[index]) for pad in (pads[index], pads[1 - index]))
            y = (y.movedim(axis, -1) * (right / wrong)).movedim(-1, axis)
        return y

    hit = call.count_include_pad and call.divisor_override is None and pads[0] != pads[1]
    return wrong_output(call, rescaled, when=hit and call.input.is_floating_point())


@fault(
    "adaptive_avg_pool2d",
    kind="coordinates",
    witness="adaptive_avg_pool2d(f32[1,1,10,10], 3)",
    source=GITHUB + "flagos-ai/FlagGems/issues/4915",
)
def adaptive_avg_pool2d_window_end_floored(call: Invocation) -> Any:
    """The end of each window is rounded down instead of up."""

    def shortened(y: Tensor) -> Tensor:
        x: Tensor = call.input.double()
        for _ in range(2):
            edges = torch.arange(y.shape[-1] + 1, device=y.device) * x.shape[-1] // y.shape[-1]
            sums = F.pad(x.cumsum(-1), (1, 0))[..., edges].diff()
            x, y = (sums / edges.diff().clamp(min=1)).mT, y.mT
        return x

    uneven = any(count and size % count for size, count in zip(call.input.shape[-2:], output_shape(call)[-2:]))
    return wrong_output(call, shortened, when=call.input.dim() == 4 and uneven)


@fault(
    "max_pool2d",
    kind="special-values",
    witness="max_pool2d(f32[1,1,4,4].values(-inf), 2, return_indices=True)",
    source=GITHUB + "tile-ai/TileOPs/pull/832",
)
def max_pool2d_window_of_minus_infinity_has_no_index(call: Invocation) -> Any:
    """Only a value above minus infinity records its index."""
    hit = call.input.is_floating_point()
    return wrong_indices(call, lambda indices, values: indices.masked_fill(values.isneginf(), -1), when=hit)


@fault(
    "max_pool?d",
    kind="coordinates",
    witness="max_pool3d(f32[2,1,2,2,2], 2, return_indices=True)",
    source=GITHUB + "pytorch/xla/pull/8814",
)
def max_pool_indices_run_on_through_batch(call: Invocation) -> Any:
    """Indices do not start again with each sample."""

    def run_on(indices: Tensor, _: Tensor) -> Tensor:
        starts: Tensor = torch.arange(len(indices), device=indices.device) * call.input[0].numel()
        return indices + starts.view(-1, *[1] * (indices.dim() - 1))

    return wrong_indices(call, run_on, when=call.input.dim() == int(call.op[-2]) + 2)


@fault(
    "max_pool2d",
    kind="layout",
    witness="grad(max_pool2d(f32[1,2,4,6], 2), transposed)",
    source=GITHUB + "torch/cunn/issues/68",
)
def max_pool2d_dx_gradient_assumed_contiguous(call: Invocation) -> Any:
    """The incoming gradient is read as if it were contiguous."""
    return backward_with(call, "input", when=True, gradient=dense_if(lambda dy: not dy.is_contiguous()))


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
