"""Faulty max unpooling."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    as_dense,
    backward_with,
    forward_with,
    has_empty_tensor,
    is_channels_last,
    output_shape,
    wrong_output,
)
from opconform.operators.variants import fault

MAX_UNPOOLS = "max_unpool[123]d"


def _planes(call: Invocation, tensor: Tensor) -> Tensor:
    return tensor.detach().flatten(-int(call.op[-2]))


@fault(MAX_UNPOOLS, kind="ties", witness="max_unpool1d(f32[1,1,2], i64[1,1,2].values(1), 2)")
def max_unpool_adds_repeats(call: Invocation) -> Any:
    """Inputs with one index are added, where one of them should be written."""

    def added(right: Tensor) -> Tensor:
        zeros = _planes(call, torch.zeros_like(right))
        return zeros.scatter_add(-1, _planes(call, call.indices), _planes(call, call.input)).view(right.shape)

    return wrong_output(call, added, when=True)


@fault(MAX_UNPOOLS, kind="unwritten", witness="max_unpool2d(f32[1,2,4,4], i64[1,2,4,4], 2)")
def max_unpool_output_not_cleared(call: Invocation) -> Any:
    """The places that no index names keep what the allocator left there."""
    buffer = call.input.new_empty(0 if has_empty_tensor(call) else output_shape(call))

    def written(right: Tensor) -> Tensor:
        return _planes(call, buffer).scatter_(-1, _planes(call, call.indices), _planes(call, call.input)).view_as(right)

    return wrong_output(call, written, when=True)


@fault(MAX_UNPOOLS, kind="layout", witness="max_unpool2d(f32[1,2,2,2], i64[1,2,2,2].channels_last, 2)")
def max_unpool_indices_in_layout_of_input(call: Invocation) -> Any:
    """Beside a contiguous input, channels-last indices are read as contiguous."""
    return forward_with(call, when=call.input.is_contiguous() and is_channels_last(call.indices), indices=as_dense)


@fault(MAX_UNPOOLS, kind="size-16bit", witness="grad(max_unpool1d(f32[1,1,1], i64[1,1,1].values(65536), 65537))")
def max_unpool_backward_index_wraps(call: Invocation) -> Any:
    """The backward pass keeps its indices in 16 bits."""
    when = math.prod(output_shape(call)[-int(call.op[-2]) :]) > 2**16
    return backward_with(call, "input", when=when, indices=lambda indices: indices % 2**16)


@fault("max_unpool2d", kind="parameters", witness="max_unpool2d(f32[1,1,2,2], i64[1,1,2,2], 2, output_size=(4,5))")
def max_unpool_rows_of_default_width(call: Invocation) -> Any:
    """With a wider `output_size`, an index is still split into row and column by the default width."""
    height, width = output_shape(call)[-2:]
    stride = call.each("stride" if call.stride else "kernel_size", 2)[1]
    usual = (call.input.shape[-1] - 1) * stride + call.each("kernel_size", 2)[1] - 2 * call.each("padding", 2)[1]

    def moved(indices: Tensor) -> Tensor:
        return (indices // usual).clamp(max=height - 1) * width + indices % usual

    return forward_with(call, when=0 < usual < width, indices=moved)
