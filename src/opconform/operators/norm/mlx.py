"""MLX's normalisation layers, with torch's signatures."""

from __future__ import annotations

from typing import Any

import mlx.nn as nn

from opconform.operators.mlx_bridge import channels_last, lacks


def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    lacks(eps <= 0, "group norm without eps")
    layer = nn.GroupNorm(num_groups, x.shape[1], eps, weight is not None or bias is not None, pytorch_compatible=True)
    if "weight" in layer:
        layer.weight = layer.weight.astype(x.dtype) if weight is None else weight
        layer.bias = layer.bias.astype(x.dtype) if bias is None else bias
    return channels_last(layer, x, x.ndim - 2)


KERNELS = {"group_norm": group_norm}
