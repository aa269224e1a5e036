"""The activations on the simulated device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invoke import Kernel
from opconform.operators.simulated import Simulated


def _without_onednn(gelu: Kernel) -> Kernel:
    """oneDNN's kernel ignores the strides of `out`, and on some processors gives NaN at infinity. It lacks float64."""

    def kernel(x: Tensor, *, out: Tensor | None = None, **options: Any) -> Tensor:
        if not x.is_floating_point():
            return gelu(x, **options) if out is None else gelu(x, out=out, **options)
        y = torch.nn.functional.gelu(x.double(), **options).to(x.dtype)
        return y if out is None else out.resize_(y.shape).copy_(y)

    return kernel


def _with_widened_input(backward: Kernel) -> Kernel:
    """The operands come as float32, so the dtype that names a half input must follow them."""

    def kernel(gradient: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype, **out: Any) -> Tensor:
        result = backward(gradient, output, dim, gradient.dtype, **out)
        return result if out else result.to(input_dtype)

    return kernel


SIMULATED = Simulated(
    widened=(".*softmax.*",),
    mended={
        "gelu": _without_onednn,
        "_softmax_backward_data": _with_widened_input,
        "_log_softmax_backward_data": _with_widened_input,
    },
)
