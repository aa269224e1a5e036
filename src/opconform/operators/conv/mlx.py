"""MLX's convolutions, with torch's signatures."""

from __future__ import annotations

from functools import partial
from typing import Any

import mlx.core as mx

from opconform.operators.mlx_bridge import channels_last, lacks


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


KERNELS = {
    "conv1d": partial(conv, 1),
    "conv2d": partial(conv, 2),
    "conv3d": partial(conv, 3),
    "conv_transpose1d": partial(conv_transpose, 1),
    "conv_transpose2d": partial(conv_transpose, 2),
    "conv_transpose3d": partial(conv_transpose, 3),
}
