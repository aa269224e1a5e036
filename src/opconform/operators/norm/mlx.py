"""MLX's normalisation layers, with torch's signatures."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from opconform.operators.mlx_bridge import channels_last, lacks


def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    lacks(eps <= 0, "group norm without eps")
    lacks(any(each is not None and each.dtype != x.dtype for each in (weight, bias)), "group norm on mixed dtypes")
    layer = nn.GroupNorm(num_groups, x.shape[1], eps, weight is not None or bias is not None, pytorch_compatible=True)
    if "weight" in layer:
        layer.weight = layer.weight.astype(x.dtype) if weight is None else weight
        layer.bias = layer.bias.astype(x.dtype) if bias is None else bias
    return channels_last(layer, x, x.ndim - 2)


def layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    lacks(any(each is not None and each.dtype != x.dtype for each in (weight, bias)), "layer norm on mixed dtypes")
    weight, bias = (None if each is None else mx.flatten(each) for each in (weight, bias))
    return mx.fast.layer_norm(mx.flatten(x, x.ndim - len(normalized_shape)), weight, bias, eps).reshape(x.shape)


KERNELS = {"group_norm": group_norm, "layer_norm": layer_norm}
