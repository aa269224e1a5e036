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
    # torch aborts on a negative stride, and refuses a 0-d array that lies within another.
    dense = mx.contiguous(array if array.ndim else array.reshape(1))
    mx.eval(dense)  # MLX is lazy, and computes only now
    return torch.utils.dlpack.from_dlpack(dense).view(array.shape).clone()


def from_torch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
    """Calls a function of MLX arrays on tensors. Autograd gets the gradients from MLX."""
    leaves, structure = torch.utils._pytree.tree_flatten((args, kwargs))  # a tuple of tensors gives its members
    keys = [key for key, value in enumerate(leaves) if torch.is_tensor(value)]

    def on_arrays(*arrays: Any) -> Any:
        placed = dict(zip(keys, arrays))
        values = [placed.get(key, value) for key, value in enumerate(leaves)]
        positional, keywords = torch.utils._pytree.tree_unflatten(values, structure)
        return function(*positional, **keywords)

    class Bridge(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
            context.arrays = list(map(to_mlx, tensors))
            return to_torch(on_arrays(*context.arrays))

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(context: Any, gradient: torch.Tensor) -> Any:
            # MLX refuses to differentiate by indices.
            floats = [at for at, key in enumerate(keys) if leaves[key].is_floating_point()]

            def on_floats(*arrays: Any) -> Any:
                placed = dict(zip(floats, arrays))
                return on_arrays(*(placed.get(at, each) for at, each in enumerate(context.arrays)))

            _, found = mx.vjp(on_floats, [context.arrays[at] for at in floats], [to_mlx(gradient)])
            return tuple(to_torch(found[floats.index(at)]) if at in floats else None for at in range(len(keys)))

    return Bridge.apply(*(leaves[key] for key in keys))


def lacks(condition: Any, what: str) -> None:
    if condition:
        raise NotImplementedError(f"MLX has no {what}")


def channels_last(function: Callable[[Any], Any], x: Any, rank: int) -> Any:
    """MLX always has a batch, and puts the channels last."""
    batched = x if x.ndim == rank + 2 else x[None]
    y = mx.moveaxis(function(mx.moveaxis(batched, 1, -1)), -1, 1)
    return y if x.ndim == rank + 2 else y[0]
