"""Arithmetic in other orders, and with operands that are rounded at other times."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Shape
from opconform.operators.algorithms import algorithm, require, working
from opconform.operators.elementwise.errors import Promoted
from opconform.operators.invocation import Invocation
from opconform.operators.invoke import invoke, torch_function
from opconform.operators.registry import get_reference

_ARITHMETIC = ("add", "sub", "mul", "div", "pow", "lerp", "addcmul", "addcdiv")
_FUNCTIONS = ("sqrt", "rsqrt", "reciprocal", "exp", "log", "sin", "cos", "erf", "tanh", "sigmoid")


def _working(call: Invocation, *, promoted: bool = True) -> Arguments:
    """The arguments, with tensors in float32 or better. Unless `promoted`, none is rounded to a half on its way."""
    args = get_reference(call.op).settled(call.args)
    require(isinstance(args, Promoted))
    assert isinstance(args, Promoted)
    dtype = working(torch.empty(0, dtype=args.common)).dtype
    given = args if promoted else call.args
    return {name: each.to(dtype) if isinstance(each, Tensor) else each for name, each in given.items()}


def _tensors(args: Arguments) -> list[Any]:
    """With each number as a 0-d tensor."""
    dtype = next(each.dtype for each in args.values() if isinstance(each, Tensor))
    return [
        each if isinstance(each, (str, type(None))) else torch.as_tensor(each, dtype=dtype) for each in args.values()
    ]


@algorithm(*_ARITHMETIC, *_FUNCTIONS, "neg", "abs", "clamp", "maximum", "minimum", integers=True)
def elementwise_fused(call: Invocation, shape: Shape) -> Tensor:
    """Loads every operand as float32, and keeps the backward pass in float32 too, as a compiler's kernel does."""
    args = _working(call, promoted=False)
    require(not isinstance(args["input"], bool))
    return invoke(torch_function(call.op, args), call.op, args)


@algorithm("add", "sub", "addcmul", "addcdiv")
def scaled_last(call: Invocation, shape: Shape) -> Tensor:
    """Applies alpha or value as the last factor, and rounds that product before it is added."""
    x, *factors, scale = _tensors(_working(call))
    term = factors[0] / factors[1] if call.op == "addcdiv" else factors[0] * factors[1] if factors[1:] else factors[0]
    return x - term * scale if call.op == "sub" else x + term * scale


@algorithm("div")
def div_by_reciprocal(call: Invocation, shape: Shape) -> Tensor:
    """Multiplies by the reciprocal of a number, as CUDA does, also where it truncates."""
    require(not isinstance(call.other, Tensor) and call.rounding_mode != "floor")
    require(not (call.rounding_mode and call.input.requires_grad))
    a, b, mode = _tensors(_working(call))
    return (a * (1 / b)).trunc() if mode else a * (1 / b)


@algorithm("div", integers=True)
def div_by_magnitudes(call: Invocation, shape: Shape) -> Tensor:
    """Divides integers by truncating, and for the floor steps down where the remainder's sign is not the divisor's."""
    dtype = torch.result_type(call.input, call.other)
    require(call.rounding_mode == "floor" and not dtype.is_floating_point)
    a, b = (torch.as_tensor(each).to(dtype).long() for each in (call.input, call.other))
    require((b != -1).all())
    quotient = a.div(b, rounding_mode="trunc")
    rest = a - quotient * b
    return quotient - ((rest != 0) & ((rest < 0) != (b < 0))).long()


@algorithm("pow")
def pow_by_logarithm(call: Invocation, shape: Shape) -> Tensor:
    """exp2(e * log2|x|), with the sign put back. Zeros, infinities and gradients go by the library's pow."""
    x, e = _tensors(_working(call))
    right = x.pow(e)
    with torch.no_grad():
        fast = (e * x.abs().log2()).exp2().copysign(right)
        is_ordinary = right.isfinite() & fast.isfinite() & x.isfinite() & (x != 0) & e.isfinite()
    return right + torch.where(is_ordinary, fast - right.detach(), 0)


@algorithm("lerp")
def lerp_as_weighted_sum(call: Invocation, shape: Shape) -> Tensor:
    """(1 - w) * start + w * end."""
    require(all(each.isfinite().all() for each in call.tensors) or not torch.is_grad_enabled())
    a, b, w = _tensors(_working(call))
    return (1 - w) * a + w * b


@algorithm("lerp")
def lerp_from_the_start(call: Invocation, shape: Shape) -> Tensor:
    """start + w * (end - start), whatever the weight."""
    a, b, w = _tensors(_working(call))
    require(not any(each.requires_grad and not each.isfinite().all() for each in (a, b, w)))
    return a + w * (b - a)
