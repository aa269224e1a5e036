"""The vendor operators that have a counterpart in torch. Each is published as `torch_npu.<name>`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from opconform.simulator import quirks
from opconform.simulator.state import state

Ints = Sequence[int]
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def overridable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which a `TorchFunctionMode` then sees whole, as it sees torch_npu's real operators."""

    @wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        operands = (*args, *kwargs.values())
        if has_torch_function(operands):
            return handle_torch_function(function, operands, *args, **kwargs)
        return function(*args, **kwargs)

    return dispatch


def _per_axis(values: Ints, input: Tensor) -> list[int]:
    """torch_npu reads one value for each spatial axis, and ignores any more."""
    return list(values[: input.dim() - 2])


def npu_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: Ints, padding: Ints, dilation: Ints, groups: int
) -> Tensor:
    if state.settings.quirks:
        quirks.require_aclop("npu_convolution")
    stride, padding, dilation = (_per_axis(values, input) for values in (stride, padding, dilation))
    return torch.convolution(input, weight, bias, stride, padding, dilation, False, [0] * len(stride), groups)


def npu_convolution_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> Gradients:
    geometry = [_per_axis(values, input) for values in (stride, padding, dilation)]
    return torch.ops.aten.convolution_backward(
        grad_output, input, weight, weight.shape[:1], *geometry, False, [0], groups, output_mask
    )


def npu_convolution_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: Ints,
    output_padding: Ints,
    stride: Ints,
    dilation: Ints,
    groups: int,
) -> Tensor:
    return torch.convolution(input, weight, bias, stride, padding, dilation, True, output_padding, groups)


def npu_pad(input: Tensor, paddings: Ints) -> Tensor:
    """Zero padding, with the pairs in the order of `torch.nn.functional.pad`."""
    return torch.constant_pad_nd(input, paddings)


def npu_transpose(self: Tensor, perm: Ints, require_contiguous: bool = True) -> Tensor:
    return self.permute(*perm).clone(memory_format=torch.contiguous_format)


def npu_dtype_cast(self: Tensor, dtype: torch.dtype) -> Tensor:
    return self.to(dtype)


OPERATORS: dict[str, Callable[..., Any]] = {
    "npu_convolution": npu_convolution,
    "npu_conv2d": npu_convolution,
    "npu_conv3d": npu_convolution,
    "npu_convolution_backward": npu_convolution_backward,
    "npu_conv2d_backward": npu_convolution_backward,
    "npu_conv3d_backward": npu_convolution_backward,
    "npu_convolution_transpose": npu_convolution_transpose,
    "npu_conv_transpose2d": npu_convolution_transpose,
    "npu_pad": npu_pad,
    "npu_transpose": npu_transpose,
    "npu_dtype_cast": npu_dtype_cast,
}
