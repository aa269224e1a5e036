"""torch's functions that an `Estimate` follows by taking them apart, in the way that a careful kernel computes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from opconform.errors import UsageError
from opconform.numerics.estimate import FORMULAS, Dims, Estimate

Function = TypeVar("Function", bound=Callable[..., Any])


def formula(*names: str) -> Callable[[Function], Function]:
    """Registers a function under torch's names for it, by default its own."""

    def register(function: Function) -> Function:
        FORMULAS.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


@formula("float", "double")
def widened(x: Estimate) -> Estimate:
    return x


@formula("to", "type_as")
def cast(x: Estimate, *_: Any, **__: Any) -> Estimate:
    """The formula runs in float64, so it cannot tell which dtype is meant. It may be the call's own."""
    return x.rounded()


@formula()
def minimum(x: Estimate, other: Any) -> Estimate:
    return -(-x).maximum(-x.lifted(other))


@formula()
def amin(x: Estimate, dim: Dims = (), keepdim: bool = False) -> Estimate:
    return -(-x).amax(dim, keepdim)


@formula("abs")
def magnitude(x: Estimate) -> Estimate:
    return x.maximum(-x)


@formula()
def relu(x: Estimate) -> Estimate:
    return x.maximum(0)


@formula("clamp", "clip")
def clamp(x: Estimate, min: Any = None, max: Any = None) -> Estimate:
    x = x if min is None else x.maximum(min)
    return x if max is None else minimum(x, max)


@formula()
def silu(x: Estimate) -> Estimate:
    return x * x.sigmoid()


@formula()
def gelu(x: Estimate, approximate: str = "none") -> Estimate:
    inner = (
        (x * math.sqrt(0.5)).erf() if approximate == "none" else ((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)).tanh()
    )
    return x * 0.5 * (inner + 1)


@formula()
def logsumexp(x: Estimate, dim: Dims, keepdim: bool = False) -> Estimate:
    """Any shift gives the same result, so the maximum brings no error."""
    top = x.value.amax(() if dim is None else dim, keepdim=True)
    total = (x - Estimate.exact(top, x.precision)).exp().sum(dim, keepdim=True).log() + Estimate.exact(top, x.precision)
    return total if keepdim else total.view(top.sum(dim).shape)


@formula()
def log_softmax(x: Estimate, dim: int) -> Estimate:
    shifted = x - Estimate.exact(x.value.amax(dim, keepdim=True), x.precision)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@formula()
def var(
    x: Estimate, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Estimate:
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim)
    return squares / (x.numel() / max(squares.numel(), 1) - (unbiased if correction is None else correction))


@formula()
def linear(x: Estimate, weight: Any, bias: Any = None) -> Estimate:
    product = x @ x.lifted(weight).mT
    return product if bias is None else product + bias


@formula()
def einsum(equation: str, *operands: Any) -> Estimate:
    """By broadcasting and summing, so it needs memory for every product."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow or "." in given or any(len(set(term)) < len(term) for term in terms):
        raise UsageError(f'Steps follows einsum only in a form like "bij,bjk->bik", not "{equation}"')
    order = [*result, *sorted(set(given) - set(result) - {","})]
    some, factors = _some_estimate(operands), []
    for term, operand in zip(terms, operands):
        aligned = some.lifted(operand).permute([term.index(axis) for axis in order if axis in term])
        factors.append(aligned[tuple(slice(None) if axis in term else None for axis in order)])
    product = math.prod(factors[1:], start=factors[0])
    return product.sum(list(range(len(result), len(order)))) if len(order) > len(result) else product


@formula()
def cat(tensors: Sequence[Any], dim: int = 0) -> Estimate:
    some, start = _some_estimate(tensors), 0
    parts, sources = [some.lifted(each) for each in tensors], []
    for part in parts:
        sources.append((part, partial(_narrowed, dim, start, part.shape[dim])))
        start += part.shape[dim]
    value, error = torch.cat([each.value for each in parts], dim), torch.cat([each.error for each in parts], dim)
    return Estimate(value, error, some.precision, sources)


def _narrowed(dim: int, start: int, length: int, x: Estimate) -> Estimate:
    return x.narrow(dim, start, length)


@formula()
def stack(tensors: Sequence[Any], dim: int = 0) -> Estimate:
    return cat([each.unsqueeze(dim) for each in tensors], dim)


def _pieces(method: str, x: Estimate, *args: Any, **kwargs: Any) -> tuple[Estimate, ...]:
    def piece(position: int, values: Tensor) -> Tensor:
        return getattr(values, method)(*args, **kwargs)[position]

    return tuple(x.moved(partial(piece, at)) for at in range(len(getattr(x.value, method)(*args, **kwargs))))


FORMULAS.update({method: partial(_pieces, method) for method in ("chunk", "split", "unbind")})


def _some_estimate(values: Sequence[Any]) -> Estimate:
    return next(each for each in values if isinstance(each, Estimate))
