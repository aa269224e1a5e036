"""Pools that go wrong only in a rarer form of the call."""

from __future__ import annotations

from typing import Any

import torch

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import GITHUB, TORCH_ISSUE, forward_with, is_channels_last, wrong_second_derivative
from opconform.operators.variants import fault


@fault(
    "avg_pool2d",
    kind="layout",
    witness="avg_pool2d(f32[1,64,8,8].channels_last.offset, 2)",
    source=TORCH_ISSUE + "174345",
)
def avg_pool2d_channels_last_offset_ignored(call: Invocation) -> Any:
    """The kernel for dense channels-last inputs reads from the start of the storage."""
    return forward_with(call, when=is_channels_last(call.input), input=lambda x: x.as_strided(x.shape, x.stride(), 0))


@fault(
    "avg_pool3d",
    kind="layout",
    witness="avg_pool3d(f32[1,2,4,4,4], 2, out=f32[1,2,2,2,2].strided)",
    source=TORCH_ISSUE + "84577",
)
def avg_pool3d_out_written_as_dense(call: Invocation) -> Any:
    """The result goes into `out` as if that were contiguous."""
    result = call.correct()
    if call.out is None:
        return result
    call.out.as_strided(result.shape, result.stride()).copy_(result)
    return call.out


@fault("avg_pool2d", kind="unwritten", witness="avg_pool2d(f32[1,2,4,4], 2, out=f32[1,2,2,2])")
def avg_pool2d_adds_to_out(call: Invocation) -> Any:
    """The sums start from what the output holds, and only a new one is zeroed first."""
    return call.correct() if call.out is None else call.out.add_(call.correct())


@fault(
    "max_pool2d",
    kind="layout",
    witness="grad(grad(max_pool2d(f32[1,3,4,4].channels_last, 2)))",
    source=GITHUB + "pytorch/functorch/issues/1019",
)
def max_pool2d_second_derivative_reads_channels_last(call: Invocation) -> Any:
    """For a channels-last input, the second derivative gathers from its direction in the wrong order."""

    def reordered(direction: torch.Tensor) -> torch.Tensor:
        return direction.movedim(1, -1).reshape(direction.shape)

    return wrong_second_derivative(call, "input", reordered, when=is_channels_last(call.input))
