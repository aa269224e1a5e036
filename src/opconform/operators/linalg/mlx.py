"""MLX's products of matrices, with torch's signatures."""

from __future__ import annotations

from typing import Any

import mlx.core as mx

from opconform.operators.mlx_bridge import lacks


def matmul(left: Any, right: Any) -> Any:
    lacks(not mx.issubdtype(left.dtype, mx.floating), "products of integers")
    return mx.matmul(left, right)


def addmm(addend: Any, left: Any, right: Any, beta: float = 1, alpha: float = 1) -> Any:
    lacks(not mx.issubdtype(left.dtype, mx.floating), "products of integers")
    is_exact = all(mx.array(float(scale)).item() == scale for scale in (alpha, beta))
    lacks(left.dtype == mx.float64 and not is_exact, "float64 scales")
    return mx.addmm(addend, left, right, alpha, beta)


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    """As `nn.Linear` computes it."""
    return matmul(x, weight.T) if bias is None else addmm(bias, x, weight.T)


KERNELS = {"matmul": matmul, "mm": matmul, "bmm": matmul, "addmm": addmm, "baddbmm": addmm, "linear": linear}
