"""MLX's pooling layers, with torch's signatures."""

from __future__ import annotations

from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from opconform.operators.mlx_bridge import channels_last, lacks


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


KERNELS = {
    "max_pool1d": partial(max_pool, 1),
    "max_pool2d": partial(max_pool, 2),
    "max_pool3d": partial(max_pool, 3),
    "avg_pool1d": partial(avg_pool, 1),
    "avg_pool2d": partial(avg_pool, 2),
    "avg_pool3d": partial(avg_pool, 3),
}
