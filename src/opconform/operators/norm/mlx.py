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


def rms_norm(x: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    lacks(weight is not None and weight.dtype != x.dtype, "RMS norm on mixed dtypes")
    eps = (2.0**-52 if x.dtype == mx.float64 else 2.0**-23) if eps is None else eps
    weight = None if weight is None else mx.flatten(weight)
    return mx.fast.rms_norm(mx.flatten(x, x.ndim - len(normalized_shape)), weight, eps).reshape(x.shape)


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    lacks(eps <= 0 or x.ndim > 4, "batch norm without eps, or of volumes")
    lacks(training and running_mean is not None, "running statistics that are updated in place")
    given = [each for each in (running_mean, running_var, weight, bias) if each is not None]
    lacks(any(each.dtype != x.dtype for each in given), "batch norm on mixed dtypes")
    layer = nn.BatchNorm(x.shape[1], eps, momentum, weight is not None or bias is not None, not training)
    if "weight" in layer:
        layer.weight = layer.weight.astype(x.dtype) if weight is None else weight
        layer.bias = layer.bias.astype(x.dtype) if bias is None else bias
    if not training:
        layer.running_mean, layer.running_var = running_mean, running_var
    return channels_last(layer.train(training), x, x.ndim - 2)


def instance_norm(
    x: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    lacks(eps <= 0, "instance norm without eps")
    lacks(running_mean is not None or not use_input_stats, "instance norm with running statistics")
    lacks(any(each is not None and each.dtype != x.dtype for each in (weight, bias)), "instance norm on mixed dtypes")
    layer = nn.InstanceNorm(x.shape[1], eps, weight is not None or bias is not None)
    if "weight" in layer:
        layer.weight = layer.weight.astype(x.dtype) if weight is None else weight
        layer.bias = layer.bias.astype(x.dtype) if bias is None else bias
    return channels_last(layer, x, x.ndim - 2)


KERNELS = {each.__name__: each for each in (group_norm, layer_norm, rms_norm, batch_norm, instance_norm)}
