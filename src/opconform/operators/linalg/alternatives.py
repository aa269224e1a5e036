"""Products of matrices as vendors' kernels compute them. Each way of multiplying serves the backward pass too."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import affordable, algorithm, require, sum_in_order, working
from opconform.operators.invocation import Invocation
from opconform.operators.linalg.spec import OPERATORS

Multiply = Callable[[Tensor, Tensor], Tensor]

_OPERATORS = {operator.name: operator for operator in OPERATORS}
#: A long sum gets longer tiles instead of more, since each is a step in Python.
MOST_TILES = 64


class _Product(torch.autograd.Function):
    """Of two batches of matrices, in the working precision and rounded to their dtype."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, multiply: Multiply) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.multiply = multiply
        return multiply(working(left), working(right)).to(left.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        left, right = ctx.saved_tensors
        pairs = zip(((gradient, right.mT), (left.mT, gradient)), ctx.needs_input_grad)
        first, second = (_Product.apply(*pair, ctx.multiply) if needed else None for pair, needed in pairs)
        return first, second, None


def _multiplied(call: Invocation, shape: Shape, multiply: Multiply, cast: Callable[[Tensor], Tensor]) -> Tensor:
    """The product of the call's factors. As in torch, a batch beside one matrix is folded into the rows."""
    left, right = (cast(call.args[name]) for name in _OPERATORS[call.op].factors)
    right = right.t() if call.op == "linear" else right
    right = right[:, None] if right.dim() == 1 else right
    left = left.reshape(-1, left.shape[-1]) if right.dim() == 2 or left.dim() == 1 else left
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    return _Product.apply(*(each.expand(*batch, -1, -1) for each in (left, right)), multiply).reshape(shape)


def _scales(call: Invocation) -> tuple[float, float]:
    return call.args.get("alpha", 1), call.args.get("beta", 1)


def _addend(call: Invocation) -> Tensor | None:
    name = _OPERATORS[call.op].addend
    return call.args[name] if name else None


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    """A scale of zero ignores the tensor, as in BLAS."""
    return tensor * scale if scale else tensor.masked_fill(torch.tensor(True), 0)


def _with_epilogue(call: Invocation, shape: Shape, multiply: Multiply) -> Tensor:
    (alpha, beta), addend = _scales(call), _addend(call)
    product = _scaled(_multiplied(call, shape, multiply, working), alpha)
    return product if addend is None else product + _scaled(working(addend), beta)


def _tiles(left: Tensor, right: Tensor, width: int) -> list[Tensor]:
    """The product of each tile of terms. Both factors are padded with zeros to whole tiles."""
    width *= math.ceil(left.shape[-1] / (width * MOST_TILES))
    spare = -left.shape[-1] % width
    pairs = zip(F.pad(left, (0, spare)).split(width, -1), F.pad(right, (0, 0, 0, spare)).split(width, -2))
    return [first @ second for first, second in pairs]


@algorithm(*_OPERATORS)
def product_tiled(call: Invocation, shape: Shape) -> Tensor:
    """Adds one tile of terms after another to a float32 accumulator, and scales and adds in the epilogue."""
    return _with_epilogue(call, shape, lambda left, right: sum(_tiles(left, right, 16), left.new_zeros(())))


@algorithm(*_OPERATORS)
def product_split_k(call: Invocation, shape: Shape) -> Tensor:
    """Deals the terms out to up to seven blocks, whose float32 sums a second kernel adds, the last one first."""

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        splits = min(left.shape[-1], 7)
        parts = (left[..., at::splits] @ right[..., at::splits, :] for at in reversed(range(splits)))
        return sum(parts, left.new_zeros(()))

    return _with_epilogue(call, shape, multiply)


@algorithm(*_OPERATORS)
def product_sequential(call: Invocation, shape: Shape) -> Tensor:
    """One thread for each element, which rounds each product and adds one after another."""
    affordable(math.prod(shape) * call.args[_OPERATORS[call.op].factors[0]].shape[-1])
    return _with_epilogue(
        call, shape, lambda left, right: sum_in_order(left[..., None] * right[..., None, :, :], -2)[..., 0, :]
    )


@algorithm(*_OPERATORS)
def product_on_matrix_units(call: Invocation, shape: Shape) -> Tensor:
    """For halves: each tile is added with truncation, and bfloat16 subnormals are flushed."""
    dtype = call.tensors[0].dtype
    require(dtype.itemsize == 2)

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        flushed = (each.masked_fill(each.abs() < torch.finfo(each.dtype).tiny, 0).double() for each in (left, right))
        total = left.new_zeros(())
        for tile in _tiles(next(flushed), next(flushed), 8):
            exact = total + tile
            nearest = exact.float()
            total = torch.where(nearest.abs() > exact.abs(), nearest.nextafter(torch.zeros(())), nearest)
        return total

    return _with_epilogue(call, shape, multiply)


@algorithm(*_OPERATORS, mixes=True)
def product_from_bfloat16_parts(call: Invocation, shape: Shape) -> Tensor:
    """Emulates float32 on bfloat16 units: each factor in three parts, and nine products, the smallest first."""
    require(call.tensors[0].dtype == torch.float32)

    def parts(values: Tensor) -> list[Tensor]:
        high = values.bfloat16().float()
        middle = (values - high).bfloat16().float()
        return [values - high - middle, middle, high]

    def multiply(left: Tensor, right: Tensor) -> Tensor:
        return sum((first @ second for first in parts(left) for second in parts(right)), left.new_zeros(()))

    return _with_epilogue(call, shape, multiply)


@algorithm("addmm", "baddbmm", "linear")
def product_starts_from_the_addend(call: Invocation, shape: Shape) -> Tensor:
    """As reference BLAS: the accumulator starts as the scaled addend, and alpha is folded into one factor."""
    (alpha, beta), addend = _scales(call), _addend(call)
    left, right = (working(call.args[name]) for name in _OPERATORS[call.op].factors)
    require(addend is not None and alpha and right.dim() > 1)
    affordable(math.prod(shape) * left.shape[-1])
    assert addend is not None
    right = right.t() if call.op == "linear" else right[..., None, :, :]
    start = _scaled(working(addend), beta).expand(shape)[..., None, :]
    return sum_in_order(torch.cat([start, left[..., None] * (right * alpha)], -2), -2)


@algorithm(*_OPERATORS)
def product_in_separate_kernels(call: Invocation, shape: Shape) -> Tensor:
    """Rounds the product before it adds the addend, and each matrix of a shared factor's gradient before the sum."""
    require(_scales(call) == (1, 1))
    product, addend = _multiplied(call, shape, torch.matmul, lambda factor: factor), _addend(call)
    return product if addend is None else product + addend
