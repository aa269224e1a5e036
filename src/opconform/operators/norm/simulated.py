"""The normalisations on the simulated device."""

from __future__ import annotations

from typing import Any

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


#: torch would keep their statistics in half.
_NORMS = ("group_norm", "layer_norm")
SIMULATED = Simulated(rounded_once=_NORMS, mixed=_NORMS, mended={"native_group_norm_backward": _with_unit_weight})
