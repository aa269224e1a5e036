"""MLX's activations, with torch's signatures."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from opconform.operators.mlx_bridge import lacks


def _run(function: Callable[..., Any], *args: Any) -> Any:
    """On the CPU MLX would start a C++ compiler for each dtype, rank and constant, only to fuse the same steps."""
    if mx.default_device() != mx.cpu:
        return function(*args)
    mx.disable_compile()
    try:
        return function(*args)
    finally:
        mx.enable_compile()


def relu(x: Any) -> Any:
    return _run(nn.relu, x)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    return _run(nn.leaky_relu, x, negative_slope)


def gelu(x: Any, approximate: str = "none") -> Any:
    return _run(nn.gelu_approx if approximate == "tanh" else nn.gelu, x)


def silu(x: Any) -> Any:
    return _run(nn.silu, x)


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """From 20 on, and from 37 in float64, a threshold changes nothing that the result can hold."""
    lacks(beta != 1 or threshold < (37 if x.dtype == mx.float64 else 20), "softplus with beta or a threshold")
    return _run(nn.softplus, x)


def hardswish(x: Any) -> Any:
    return _run(nn.hardswish, x)


def softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    """`precise` asks for float32, even of float64."""
    lacks(dtype is not None or not x.ndim, "softmax with a dtype, or without a dimension")
    return mx.softmax(x, axis=dim, precise=x.dtype != mx.float64)


def log_softmax(x: Any, dim: int, dtype: Any = None) -> Any:
    lacks(dtype is not None or not x.ndim, "log_softmax with a dtype, or without a dimension")
    return _run(nn.log_softmax, x, dim)


KERNELS = {each.__name__: each for each in (relu, leaky_relu, gelu, silu, softplus, hardswish, softmax, log_softmax)}
