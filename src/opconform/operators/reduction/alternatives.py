"""Correct reductions, scans and sorts that take another way than torch's CPU kernels do."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, require, sum_in_order, working
from opconform.operators.invocation import Invocation
from opconform.operators.reduction.views import as_rows, from_rows, length

LOG2_E = math.log2(math.e)
#: The algorithms that loop in Python take no more steps than this.
MOST_STEPS = 1100


class _WithBackward(torch.autograd.Function):
    """`values`, with a backward pass of its own from the column of incoming gradients to the rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, values: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.backward = backward
        return values.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.backward(gradient), None, None


def _terms(call: Invocation, *, round_first: bool = False) -> Tensor:
    """The rows, in the dtype in which they are added."""
    rows, dtype = as_rows(call), call.dtype or call.input.dtype
    require(dtype.is_floating_point)
    return (rows.to(dtype) if round_first else rows).to(torch.promote_types(dtype, torch.float32))


def _blocks(rows: Tensor, size: int, spare: float = 0) -> Tensor:
    """As [row, block, place]."""
    return F.pad(rows, (0, -rows.shape[1] % size), value=spare).unflatten(1, (-1, size))


def _pairwise(rows: Tensor, join: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
    while rows.shape[1] > 1:
        half = rows.shape[1] // 2
        rows = torch.cat([join(rows[:, :half], rows[:, half : 2 * half]), rows[:, 2 * half :]], 1)
    return rows


def _divided(call: Invocation, sums: Tensor) -> Tensor:
    return sums * (1 / length(call)) if call.op == "mean" else sums


@algorithm("sum", "mean", integers=True)
def sum_sequential(call: Invocation, shape: Shape) -> Tensor:
    """One accumulator takes one element after another."""
    return _divided(call, sum_in_order(_terms(call), 1))


@algorithm("sum", "mean", integers=True)
def sum_pairwise(call: Invocation, shape: Shape) -> Tensor:
    """A tree of additions, on an input that was first converted to the result's dtype."""
    return _divided(call, _pairwise(_terms(call, round_first=True)))


@algorithm("sum", "mean", integers=True)
def sum_split(call: Invocation, shape: Shape) -> Tensor:
    """Blocks of 256 are summed apart, and a second pass adds their results. A mean scales each block's sum."""
    return sum_in_order(_divided(call, _blocks(_terms(call), 256).sum(2)), 1)


class _ScanInOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, terms: Tensor) -> Tensor:
        with np.errstate(all="ignore"):  # numpy, because torch.cumsum accumulates in float64
            return torch.from_numpy(np.cumsum(terms.detach().numpy(), -1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _ScanInOrder.apply(gradient.flip(-1)).flip(-1)


@algorithm("cumsum", integers=True)
def cumsum_sequential(call: Invocation, shape: Shape) -> Tensor:
    """One accumulator runs along each slice."""
    return from_rows(call, _ScanInOrder.apply(_terms(call)))


@algorithm("cumsum", integers=True)
def cumsum_blocked(call: Invocation, shape: Shape) -> Tensor:
    """Blocks of 128 are scanned by doubling steps, and each then gets the sum of those before it."""
    blocks = _blocks(_terms(call, round_first=True), 128)
    for step in (1, 2, 4, 8, 16, 32, 64):
        blocks = blocks + F.pad(blocks[..., :-step], (step, 0))
    carried = F.pad(_ScanInOrder.apply(blocks[..., -1])[:, :-1], (1, 0))
    return from_rows(call, (blocks + carried[..., None]).flatten(1)[:, : length(call)])


def _variance(call: Invocation, rows: Tensor, mean: Tensor, squares: Tensor) -> Tensor:
    """With the backward pass that autograd has, which rounds after each step."""
    freedom, x = length(call) - call.correction, rows.detach()
    require(freedom > 0)
    variance = (squares / freedom).to(x.dtype)
    return _WithBackward.apply(rows, variance, lambda g: (2 / freedom * g) * (x - mean.to(x.dtype)))


@algorithm("var")
def var_two_passes(call: Invocation, shape: Shape) -> Tensor:
    """The mean and then the squared deviations, each with one accumulator."""
    x = working((rows := as_rows(call)).detach())
    mean = sum_in_order(x, 1) / length(call)
    return _variance(call, rows, mean, sum_in_order((x - mean).square(), 1))


@algorithm("var")
def var_welford(call: Invocation, shape: Shape) -> Tensor:
    """Welford's update along as few lanes as time allows, which are then merged by Chan's formula."""
    x = working((rows := as_rows(call)).detach()).numpy()
    lanes = 1 << math.ceil(math.log2(math.ceil(x.shape[1] / MOST_STEPS)))
    counts, mean, squares = (np.zeros((size, lanes), x.dtype) for size in (1, len(x), len(x)))
    with np.errstate(all="ignore"):
        for start in range(0, x.shape[1], lanes):
            values = x[:, start : start + lanes]
            live = np.s_[:, : values.shape[1]]
            counts[live] += 1
            delta = values - mean[live]
            mean[live] += delta / counts[live]
            squares[live] += delta * (values - mean[live])
        while (lanes := lanes // 2) > 0:
            low, high = np.s_[:, :lanes], np.s_[:, lanes:]
            delta, share = mean[high] - mean[low], counts[high] / (counts[low] + counts[high])
            squares = squares[low] + squares[high] + delta * delta * counts[low] * share
            mean, counts = mean[low] + delta * share, counts[low] + counts[high]
    return _variance(call, rows, torch.from_numpy(mean), torch.from_numpy(squares))


def _power(base: Tensor, exponent: float) -> Tensor:
    return base * base if exponent == 2 else base if exponent == 1 else (exponent * base.log2()).exp2()


def _norm(call: Invocation, norm: Callable[[Tensor], Tensor]) -> Tensor:
    require(math.isfinite(call.ord) and call.ord != 0)
    x = (rows := _terms(call)).detach()
    y = norm(x.abs()).to(call.dtype or call.input.dtype).to(x.dtype)

    def backward(g: Tensor) -> Tensor:
        slope = x.sign() if call.ord == 1 else x.sign() * _power(x.abs() / y, call.ord - 1)
        return g * slope.masked_fill((x == 0) | (y == 0), 0)

    return _WithBackward.apply(rows, y, backward)


@algorithm("vector_norm")
def vector_norm_by_exp2(call: Invocation, shape: Shape) -> Tensor:
    """One accumulator, and powers through exp2 and log2."""
    return _norm(call, lambda sizes: _power(sum_in_order(_power(sizes, call.ord), 1), 1 / call.ord))


@algorithm("vector_norm")
def vector_norm_scaled(call: Invocation, shape: Shape) -> Tensor:
    """Divides by the element that counts most, so that no power overflows."""

    def norm(sizes: Tensor) -> Tensor:
        scale = (sizes.amax if call.ord > 0 else sizes.amin)(1, keepdim=True)
        scale = scale.where(scale.isfinite() & (scale > 0), 1)
        return scale * _pairwise((sizes / scale) ** call.ord) ** (1 / call.ord)

    return _norm(call, norm)


@algorithm("logsumexp")
def logsumexp_online(call: Invocation, shape: Shape) -> Tensor:
    """One pass over blocks with exp2, which rescales its sum whenever the maximum rises."""
    x = (rows := working(as_rows(call))).detach()
    top, total = torch.full_like(x[:, :1], -math.inf), torch.zeros_like(x[:, :1])
    for block in x.split(max(16, x.shape[1] // 64), 1):
        higher = torch.maximum(top, block.amax(1, keepdim=True))
        shift = higher.where(higher.isfinite(), 0)
        total = total * ((top - shift) * LOG2_E).exp2() + ((block - shift) * LOG2_E).exp2().sum(1, keepdim=True)
        top = higher
    y = total.log2() / LOG2_E + shift
    return _WithBackward.apply(rows, y, lambda g: g * ((x - y) * LOG2_E).exp2())


@algorithm("logsumexp")
def logsumexp_in_steps(call: Invocation, shape: Shape) -> Tensor:
    """A chain of kernels, each of which rounds to the input's dtype."""
    x = (rows := as_rows(call)).detach()
    top = x.amax(1, keepdim=True).nan_to_num(math.nan, 0, 0)
    y = sum_in_order(working((x - top).exp()), 1).to(x.dtype).log() + top
    return _WithBackward.apply(rows, y, lambda g: g * (x - y).exp())


def _extreme(call: Invocation, rows: Tensor) -> Tensor:
    return _pairwise(rows, torch.maximum if call.op.endswith("max") else torch.minimum)


@algorithm("amax", "amin", integers=True)
def extreme_by_tree(call: Invocation, shape: Shape) -> Tensor:
    """A tree of comparisons. The gradient is multiplied by the reciprocal of the number of ties."""
    x = (rows := working(as_rows(call))).detach()
    holds = x == (y := _extreme(call, x))
    return _WithBackward.apply(rows, y, lambda g: (g * holds.sum(1, keepdim=True).to(g).reciprocal()).where(holds, 0))


@algorithm("argmax", "argmin", integers=True)
def index_of_extreme_in_two_passes(call: Invocation, shape: Shape) -> Tensor:
    """Finds the extreme, and then the least index that holds it."""
    rows = as_rows(call)
    holds = (rows == _extreme(call, rows)) | rows.isnan()
    return torch.arange(length(call)).where(holds, length(call)).amin(1)


@algorithm("any", "all", integers=True)
def truth_by_counting(call: Invocation, shape: Shape) -> Tensor:
    """Counts the elements that are not zero."""
    return (as_rows(call) != 0).sum(1) >= (1 if call.op == "any" else length(call))


def _ranked(call: Invocation, indices: Tensor) -> Any:
    if call.op == "argsort":
        return from_rows(call, indices)
    return from_rows(call, as_rows(call).gather(1, indices)), from_rows(call, indices)


def _last_ties_first(call: Invocation, descending: bool) -> Tensor:
    return length(call) - 1 - as_rows(call).detach().flip(1).argsort(dim=1, descending=descending, stable=True)


@algorithm("sort", "argsort", integers=True)
def sort_reverses_ties(call: Invocation, shape: Shape) -> Any:
    """An unstable sort, in which equal values come out last first."""
    require(not call.stable)
    return _ranked(call, _last_ties_first(call, call.descending))


@algorithm("topk", integers=True)
def topk_by_selection(call: Invocation, shape: Shape) -> Any:
    """Takes the last of equal values, and leaves its choice in the input's order unless it must be sorted."""
    indices = _last_ties_first(call, call.largest)[:, : call.k]
    return _ranked(call, indices if call.sorted else indices.sort().values)
