"""MLX's activations, with torch's signatures."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from opconform.operators.mlx_bridge import lacks


def relu(x: Any) -> Any:
    return nn.relu(x)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    return nn.leaky_relu(x, negative_slope)


def gelu(x: Any, approximate: str = "none") -> Any:
    return nn.gelu_approx(x) if approximate == "tanh" else nn.gelu(x)


def silu(x: Any) -> Any:
    return nn.silu(x)


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """From 20 on, and from 37 in float64, a threshold changes nothing that the result can hold."""
    lacks(beta != 1 or threshold < (37 if x.dtype == mx.float64 else 20), "softplus with beta or a threshold")
    return nn.softplus(x)


def hardswish(x: Any) -> Any:
    return nn.hardswish(x)


def softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    """`precise` asks for sums in float32."""
    lacks(dtype is not None or not x.ndim, "softmax with a dtype, or without a dimension")
    return mx.softmax(x, axis=dim, precise=True)


def log_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    lacks(dtype is not None or not x.ndim, "log_softmax with a dtype, or without a dimension")
    return nn.log_softmax(x, axis=dim)


KERNELS = {
    each.__name__: each for each in (relu, leaky_relu, gelu, silu, softplus, hardswish, softmax, log_softmax)
}
