"""Carries tensors and gradients between torch and MLX.

Each family's `mlx.py` has a table `KERNELS` with a function of MLX arrays for each operator. Such a function only moves
axes and renames arguments. For what MLX lacks it raises NotImplementedError, and never builds it from parts.
Repro scripts hold copies of those functions and of these, so they may use no imports but `math`, `Any`, `Callable`,
`torch`, `mx` and `nn`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import torch


def to_mlx(tensor: torch.Tensor) -> Any:
    """It keeps the strides. Without a dtype, MLX would narrow float64."""
    dtype = mx.bool_ if tensor.dtype == torch.bool else getattr(mx, str(tensor.dtype).removeprefix("torch."))
    return mx.asarray(tensor.detach(), dtype=dtype)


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
        @torch.autograd.function.once_differentiable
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
