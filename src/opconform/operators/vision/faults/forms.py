"""Vision functions that go wrong only in a rarer form of the call."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import TORCH_ISSUE, wrong_output
from opconform.operators.variants import fault


@fault("pixel_shuffle", kind="mutation", witness="pixel_shuffle(f32[1,2,3,3], 1)", source=TORCH_ISSUE + "82235")
def pixel_shuffle_by_one_returns_a_view(call: Invocation) -> Any:
    """With a factor of 1 the result is a view of the input, and no copy."""
    result = call.correct()
    return call.input.view_as(result) if call.upscale_factor == 1 else result


@fault("pixel_unshuffle", kind="shape-path", witness="pixel_unshuffle(bool[1,2,4,4], 2)")
def pixel_unshuffle_bool_is_all_true(call: Invocation) -> Any:
    """Booleans are tested against the wrong constant on their way, and all come out true."""
    return wrong_output(call, lambda right: right.fill_(True), when=call.input.dtype == torch.bool)


@fault("interpolate", kind="coordinates", witness="interpolate(f32[1,1,10], scale_factor=0.7)")
def interpolate_size_from_float32_scale(call: Invocation) -> Any:
    """The output's size is computed from the scale factor rounded to float32."""
    right = call.correct()
    if call.scale_factor is None:
        return right
    scales = call.each("scale_factor", call.input.dim() - 2)
    sizes = [max(int(size * float(np.float32(scale))), 1) for size, scale in zip(call.input.shape[2:], scales)]
    if sizes == list(right.shape[2:]):
        return right
    return call.correct(size=tuple(sizes), scale_factor=None, recompute_scale_factor=None)
