"""MLX's losses, with torch's signatures."""

from __future__ import annotations

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from opconform.operators.mlx_bridge import lacks


def nll_loss(
    x: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Any:
    lacks(weight is not None, "weights of classes")
    lacks(target.ndim == x.ndim, "target with the input's rank")
    lacks(mx.any(target.astype(mx.int64) == ignore_index).item(), "ignore_index")
    return nn.losses.nll_loss(x, mx.stop_gradient(target), int(x.ndim > 1), reduction)


def cross_entropy(
    x: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    lacks(weight is not None, "weights of classes")
    lacks(target.ndim == x.ndim, "cross entropy for probabilities that need not add up to 1")
    lacks(mx.any(target.astype(mx.int64) == ignore_index).item(), "ignore_index")
    lacks(label_smoothing == 1, "label_smoothing of 1")
    return nn.losses.cross_entropy(x, mx.stop_gradient(target), None, int(x.ndim > 1), label_smoothing, reduction)


def mse_loss(
    x: Any, target: Any, size_average: Any = None, reduce: Any = None, reduction: str = "mean", weight: Any = None
) -> Any:
    lacks(weight is not None, "weighted squared error")
    lacks(x.shape != target.shape, "squared error that broadcasts")
    return nn.losses.mse_loss(x, target, reduction)


def binary_cross_entropy_with_logits(
    x: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    pos_weight: Any = None,
) -> Any:
    lacks(pos_weight is not None, "pos_weight")
    lacks(any(each is not None and each.dtype != x.dtype for each in (target, weight)), "loss on mixed dtypes")
    weight = None if weight is None else mx.broadcast_to(weight, x.shape)
    return nn.losses.binary_cross_entropy(x, target, weight, True, reduction)


KERNELS = {each.__name__: each for each in (nll_loss, cross_entropy, mse_loss, binary_cross_entropy_with_logits)}
