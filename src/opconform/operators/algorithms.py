"""What the alternatives share: argument checks, the working precision, and sums in a fixed order."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.invocation import Implementation, Invocation, several
from opconform.operators.variants import alternative

#: The most elements that an algorithm may hold in one temporary.
MAX_TEMPORARY = 1 << 22

#: Takes a valid call and the shape of its first result. Returns the result before rounding, or a tuple of them.
Algorithm = Callable[[Invocation, Shape], Any]


class NotApplicable(Exception):
    """The algorithm does not cover this call, which goes to the reference instead."""


def require(condition: object) -> None:
    if not condition:
        raise NotApplicable


def affordable(elements: int) -> None:
    require(elements <= MAX_TEMPORARY)


def working(tensor: Tensor) -> Tensor:
    """Halves and float8 as float32, and anything else as it is."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """`vector`, shaped to broadcast along one of the last `rank` axes."""
    return vector.reshape([-1 if position == axis else 1 for position in range(rank)])


def is_moderate(tensor: Tensor) -> bool:
    """Finite, and so far from overflow that a sum of products of such values is too."""
    values = working(tensor.detach())
    return not values.is_floating_point() or bool(values.abs().max() < torch.finfo(values.dtype).max ** 0.4)


def algorithm(*ops: str, integers: bool = False, mixes: bool = False) -> Callable[[Algorithm], Implementation]:
    """Registers an alternative that raises where torch does, sees no empty tensor, and is rounded once.

    Calls on integers or booleans go to the reference unless `integers` is set. The algorithm's steps must be twice
    differentiable, or else be marked `once_differentiable`.

    An algorithm that `mixes` lets values meet that the operator keeps apart, in a transform or through a weight of
    zero. It would spread an infinity, so it gets only moderate inputs and gradients.
    """

    def register(function: Algorithm) -> Implementation:
        @functools.wraps(function)
        def kernel(call: Invocation) -> Any:
            tensors, reference = call.tensors, call.correct()
            first = several(reference)[0]
            try:
                require(first.numel() and all(tensor.numel() for tensor in tensors))
                require(integers or tensors[0].is_floating_point())
                require(not mixes or all(map(is_moderate, tensors)))
                computed = function(call, tuple(first.shape))
            except NotApplicable:
                return reference

            def finished(result: Tensor, expected: Tensor) -> Tensor:
                if result.shape != expected.shape:
                    result = result.reshape(expected.shape)
                result = result.to(expected.dtype)
                return _ModerateGradient.apply(result, expected) if mixes else call.unshared(result)

            if isinstance(reference, tuple):
                return tuple(finished(*pair) for pair in zip(computed, reference, strict=True))
            return finished(computed, reference)

        return alternative(*ops)(kernel)

    return register


class _ModerateGradient(torch.autograd.Function):
    """The first argument. A gradient that is not moderate goes back through the second."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, reference: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (gradient, None) if is_moderate(gradient) else (None, gradient)


class _SumInOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Tensor, dim: int) -> Tensor:
        ctx.shape = terms.shape
        with np.errstate(all="ignore"):  # numpy, because torch.cumsum accumulates in float64
            return torch.from_numpy(np.cumsum(terms.detach().numpy(), dim).take([-1], dim))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.expand(ctx.shape), None


class _RepeatInOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dim: int, count: int) -> Tensor:
        ctx.dim = dim
        return values.repeat_interleave(count, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return sum_in_order(gradient, ctx.dim), None, None


def sum_in_order(terms: Tensor, dim: int) -> Tensor:
    """Adds one term after another, rounding each time. Keeps the dimension."""
    return _SumInOrder.apply(terms, dim)


def repeat_in_order(values: Tensor, dim: int, count: int) -> Tensor:
    """Broadcasts a dimension of size 1. The gradient is added up by `sum_in_order`."""
    return _RepeatInOrder.apply(values, dim, count)
