"""Faulty adaptive max pools."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.pool.faults.common import wrong_indices
from opconform.operators.tricks import (
    TORCH_ISSUE,
    backward_with,
    is_channels_last,
    output_shape,
    read_as_channels_last,
    wrong_gradient,
    wrong_output,
)
from opconform.operators.variants import fault


@fault(
    "adaptive_max_pool2d",
    kind="layout",
    witness="adaptive_max_pool2d(f32[2,4,7,6].channels_last, (3,2))",
    source=TORCH_ISSUE + "67239",
)
def adaptive_max_pool2d_channels_last_written_as_contiguous(call: Invocation) -> Any:
    """The output is allocated channels-last and written as if it were contiguous."""
    hit = call.input.dim() == 4 and is_channels_last(call.input)
    return wrong_output(call, read_as_channels_last, when=hit)


@fault(
    "adaptive_max_pool3d",
    kind="layout",
    witness="grad(adaptive_max_pool3d(f32[1,3,4,6,7].channels_last, (2,3,4)))",
    source=TORCH_ISSUE + "197888",
)
def adaptive_max_pool3d_dx_channels_last_indices(call: Invocation) -> Any:
    """The backward pass reads channels-last indices as if they were contiguous."""

    def scatter(right: Tensor, incoming: Tensor) -> Tensor:
        indices = call.wide(return_indices=True)[1].movedim(1, -1).reshape(incoming.shape).flatten(2)
        planes = torch.zeros_like(right).double().flatten(2)
        return planes.scatter_add(2, indices, incoming.double().flatten(2)).view(right.shape)

    return wrong_gradient(call, "input", scatter, when=call.input.dim() == 5 and is_channels_last(call.input))


@fault(
    "adaptive_max_pool2d",
    kind="parameters",
    witness="adaptive_max_pool2d(f32[2,4,7,5], (4,3))",
    source=TORCH_ISSUE + "190064",
)
def adaptive_max_pool2d_fixed_windows(call: Invocation) -> Any:
    """Shrinking uses one kernel size and stride for all windows, which is right only if the sizes divide."""

    def with_fixed_windows(right: Tensor) -> Tensor:
        strides = [size // count for size, count in sizes]
        kernels = [size - (count - 1) * (size // count) for size, count in sizes]
        return F.max_pool2d(call.input.double(), kernels, strides)

    sizes = list(zip(call.input.shape[-2:], output_shape(call)[-2:]))
    hit = all(size >= count > 0 for size, count in sizes) and any(size % count for size, count in sizes)
    return wrong_output(call, with_fixed_windows, when=hit)


@fault("adaptive_max_pool1d", kind="ties", witness="adaptive_max_pool1d(f32[1,2,12].ints(0,1), 4, return_indices=True)")
def adaptive_max_pool1d_index_found_by_value(call: Invocation) -> Any:
    """In short rows, the index is that of the row's first equal value, which may lie in another window."""

    def first_equal(indices: Tensor, values: Tensor) -> Tensor:
        equal = call.input[..., None, :] == values[..., None]
        return torch.where(equal.any(-1), equal.int().argmax(-1), indices)

    return wrong_indices(call, first_equal, when=call.input.shape[-1] <= 32)


@fault("adaptive_max_pool1d", kind="shape-path", witness="grad(adaptive_max_pool1d(f32[2,4,7], 5))")
def adaptive_max_pool1d_dx_shared_winner_overwritten(call: Invocation) -> Any:
    """The backward pass stores instead of adding, so an element that wins two windows keeps only one gradient."""

    def last_only(g: Tensor) -> Tensor:
        indices = call.wide(return_indices=True)[1]
        return g.masked_fill(indices == F.pad(indices[..., 1:], (0, 1), value=-1), 0)

    return backward_with(call, "input", when=True, gradient=last_only)


@fault("adaptive_max_pool3d", kind="low-precision", witness="adaptive_max_pool3d(f64[1,2,4,4,4], 2)")
def adaptive_max_pool3d_f64_compared_as_float(call: Invocation) -> Any:
    """The running maximum of float64 values is held in float32."""
    return wrong_output(call, Tensor.float, when=call.input.dtype == torch.float64)
