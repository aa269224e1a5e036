"""MLX's operators, with the signatures of torch.nn.functional. Repro scripts hold copies of these functions.

Each only moves axes and renames arguments. What MLX lacks raises NotImplementedError, and is never built from parts.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import torch


def to_mlx(tensor: torch.Tensor) -> Any:
    """It keeps the strides. Without a dtype, MLX would narrow float64."""
    return mx.asarray(tensor.detach(), dtype=getattr(mx, str(tensor.dtype).removeprefix("torch.")))


def to_torch(array: Any) -> torch.Tensor:
    array = mx.contiguous(array)  # torch aborts on a negative stride
    mx.eval(array)  # MLX is lazy, and computes only now
    return torch.utils.dlpack.from_dlpack(array).clone()


def from_torch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Calls a function of MLX arrays on tensors. Autograd gets the gradients from MLX."""
    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    keys = [key for key, value in given.items() if torch.is_tensor(value)]

    def on_arrays(*arrays: Any) -> Any:
        values = {**given, **dict(zip(keys, arrays))}
        return function(*(values[at] for at in range(len(args))), **{name: values[name] for name in kwargs})

    class Bridge(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
            context.arrays = list(map(to_mlx, tensors))
            return to_torch(on_arrays(*context.arrays))

        @staticmethod
        def backward(context: Any, gradient: torch.Tensor) -> Any:
            return tuple(map(to_torch, mx.vjp(on_arrays, context.arrays, [to_mlx(gradient)])[1]))

    return Bridge.apply(*(given[key] for key in keys))


def lacks(condition: Any, what: str) -> None:
    if condition:
        raise NotImplementedError(f"MLX has no {what}")


def channels_last(function: Callable[[Any], Any], x: Any, rank: int) -> Any:
    """MLX always has a batch, and puts the channels last."""
    batched = x if x.ndim == rank + 2 else x[None]
    y = mx.moveaxis(function(mx.moveaxis(batched, 1, -1)), -1, 1)
    return y if x.ndim == rank + 2 else y[0]


def with_bias(y: Any, bias: Any) -> Any:
    """As MLX's own layers add it."""
    return y if bias is None else y + bias


def conv(
    rank: int,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    lacks(not mx.issubdtype(x.dtype, mx.floating), "integer convolution")
    lacks(padding == "same", "padding='same'")
    lacks(rank == 3 and groups != 1, "groups in 3-d convolution")
    options = stride, 0 if padding == "valid" else padding, dilation, groups
    function, filters = getattr(mx, f"conv{rank}d"), mx.moveaxis(weight, 1, -1)
    return channels_last(lambda x: with_bias(function(x, filters, *options), bias), x, rank)


def conv_transpose(
    rank: int,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    lacks(not mx.issubdtype(x.dtype, mx.floating), "integer convolution")
    lacks(groups != 1, "groups in transposed convolution")
    options = stride, padding, dilation, output_padding
    function, filters = getattr(mx, f"conv_transpose{rank}d"), mx.moveaxis(weight, 0, -1)
    return channels_last(lambda x: with_bias(function(x, filters, *options), bias), x, rank)


def max_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    lacks(dilation != 1 or ceil_mode or return_indices, "dilation, ceil_mode or indices in pooling")
    return channels_last(getattr(nn, f"MaxPool{rank}d")(kernel_size, stride, padding), x, rank)


def avg_pool(
    rank: int,
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    lacks(not mx.issubdtype(x.dtype, mx.floating), "integer average")
    lacks(ceil_mode or divisor_override is not None, "ceil_mode or divisor_override in pooling")
    lacks(padding != 0 and not count_include_pad, "average that leaves out the padding")
    return channels_last(getattr(nn, f"AvgPool{rank}d")(kernel_size, stride, padding), x, rank)


def pad(x: Any, pad: tuple[int, ...], mode: str = "constant", value: float | None = None) -> Any:
    lacks(mode == "circular" or min(pad, default=0) < 0, "circular or negative padding")
    pairs = list(zip(pad[::2], pad[1::2]))[::-1]
    widths = [(0, 0)] * (x.ndim - len(pairs)) + pairs
    fill = mx.array(0 if value is None else value, x.dtype)
    return mx.pad(x, widths, "edge" if mode == "replicate" else mode, fill)


def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    lacks(eps <= 0, "group norm without eps")
    layer = nn.GroupNorm(num_groups, x.shape[1], eps, weight is not None or bias is not None, pytorch_compatible=True)
    if "weight" in layer:
        layer.weight = layer.weight.astype(x.dtype) if weight is None else weight
        layer.bias = layer.bias.astype(x.dtype) if bias is None else bias
    return channels_last(layer, x, x.ndim - 2)


def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """MLX takes only factors. With one that gives no whole size it centres the result, where torch does not."""
    rank, sizes = x.ndim - 2, x.shape[2:]
    lacks(mode in ("area", "nearest-exact", "lanczos"), f"{mode} resizing")
    lacks(mode != "nearest" and not mx.issubdtype(x.dtype, mx.floating), "integer interpolation")
    lacks(antialias and align_corners, "antialiasing with align_corners")
    target = scale_factor if size is None else size
    target = target if isinstance(target, tuple) else (target,) * rank
    resized = target if size is not None else [math.floor(n * factor) for n, factor in zip(sizes, target)]
    factors = tuple(m / n for n, m in zip(sizes, resized))
    is_whole = size is not None or recompute_scale_factor or factors == target
    lacks(not is_whole or [int(n * f) for n, f in zip(sizes, factors)] != list(resized), "factor for this size")
    lacks(mode == "nearest" and any(f > 1 and f % 1 for f in factors), "rounding down when it enlarges by a fraction")
    kind = "cubic" if mode == "bicubic" else mode if mode == "nearest" else "linear"
    layer = nn.Upsample(factors, kind, bool(align_corners), antialias)
    return channels_last(layer, x, rank).astype(x.dtype)  # its float32 weights promote a half input
