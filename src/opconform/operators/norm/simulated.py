"""The normalisations on the simulated device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.operators.invoke import Kernel
from opconform.operators.simulated import Simulated


def _with_unit_weight(backward: Kernel) -> Kernel:
    """The CPU's group norm cannot give a bias its gradient when there is no weight."""

    def kernel(
        grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None, *rest: Any, **out: Any
    ) -> Any:
        return backward(grad, x, mean, rstd, mean.new_ones(x.shape[1]) if weight is None else weight, *rest, **out)

    return kernel


def _with_fresh_statistics(backward: Kernel) -> Kernel:
    """The CPU's batch norm saves its statistics in half, unless it has float32 parameters."""

    def kernel(grad: Tensor, x: Tensor, *rest: Any, **out: Any) -> Any:
        weight, running_mean, running_var, mean, rstd, training, eps, wanted = rest
        if training and x.dtype == torch.float32:
            _, mean, rstd = torch.native_batch_norm(x, None, None, None, None, True, 0.0, eps)
        return backward(grad, x, weight, running_mean, running_var, mean, rstd, training, eps, wanted, **out)

    return kernel


#: torch would keep their statistics in half.
_NORMS = ("group_norm", "layer_norm")
SIMULATED = Simulated(
    widened=(".*_norm.*",),
    rounded_once=_NORMS,
    mixed=_NORMS,
    mended={"native_group_norm_backward": _with_unit_weight, "native_batch_norm_backward": _with_fresh_statistics},
)
