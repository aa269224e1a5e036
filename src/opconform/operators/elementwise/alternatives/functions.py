"""Elementary functions by range reduction and polynomials, within the ulps that vendors document."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from opconform.cases.model import Shape
from opconform.operators.algorithms import algorithm, working
from opconform.operators.invocation import Invocation

#: pi/2 in two parts. The first has so few digits that its multiples are exact.
_HALF_PI = round(math.pi / 2 * 2**30) / 2**30
_HALF_PI_REST = (math.pi / 2 - _HALF_PI) + math.cos(math.pi / 2)


class _Approximated(torch.autograd.Function):
    """`slope` takes the input and the approximate result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor], slope: Callable[..., Tensor]) -> Tensor:
        y = function(x)
        ctx.slope = slope(x, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.slope, None, None


def _approximated(call: Invocation, function: Callable[[Tensor], Tensor], slope: Callable[..., Tensor]) -> Tensor:
    return _Approximated.apply(working(call.input), function, slope)


def _terms(x: Tensor, count: int) -> int:
    """float64 takes twice as many as float32."""
    return 2 * count if x.dtype == torch.float64 else count


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The constant comes first."""
    total = torch.zeros_like(x)
    for each in reversed(coefficients):
        total = total * x + each
    return total


def _exp(x: Tensor) -> Tensor:
    scaled = (x * math.log2(math.e)).clamp(-2000, 2000)
    whole = scaled.round()
    fraction = _polynomial(scaled - whole, [math.log(2) ** n / math.factorial(n) for n in range(_terms(x, 8))])
    y = fraction * (whole - whole // 2).exp2() * (whole // 2).exp2()
    return y.masked_fill(y < torch.finfo(x.dtype).smallest_normal, 0)


def _log(x: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(x)
    is_low = mantissa < math.sqrt(0.5)
    mantissa = torch.where(is_low, 2 * mantissa, mantissa)
    s = (mantissa - 1) / (mantissa + 1)
    y = s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(_terms(x, 6))])
    y = y + (exponent - is_low.int()).to(x.dtype) * math.log(2)
    return torch.where((x > 0) & x.isfinite(), y, x.log())


def _sin(x: Tensor, quarter_turns: int = 0) -> Tensor:
    turns = (x.double() / (math.pi / 2)).round()
    r = (x.double() - turns * _HALF_PI - turns * _HALF_PI_REST).to(x.dtype)
    sine = r + r * r * r * _polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, _terms(x, 5))])
    cosine = _polynomial(r * r, [(-1) ** n / math.factorial(2 * n) for n in range(_terms(x, 6))])
    quadrant = (turns + quarter_turns) % 4
    y = torch.where(quadrant % 2 == 0, sine, cosine) * torch.where(quadrant < 2, 1, -1)
    return torch.where(x.abs() < 1e5, y, x.cos() if quarter_turns else x.sin())


def _tanh(x: Tensor) -> Tensor:
    fraction = torch.full_like(x, 2 * _terms(x, 4) + 1)
    for n in reversed(range(_terms(x, 4))):
        fraction = 2 * n + 1 + x * x / fraction
    return torch.where(x.abs() < 0.6, x / fraction, (1 - 2 / (_exp(2 * x.abs()) + 1)).copysign(x))


def _erf(x: Tensor) -> Tensor:
    series = [(-1) ** n * 2 / math.sqrt(math.pi) / (math.factorial(n) * (2 * n + 1)) for n in range(_terms(x, 11))]
    t = 1 / (1 + 0.3275911 * x.abs())  # Abramowitz and Stegun, 7.1.26
    tail = t * _polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)) * _exp(-x * x)
    tail = x.abs().erfc() if x.dtype == torch.float64 else tail
    return torch.where(x.abs() < 1, x * _polynomial(x * x, series), (1 - tail).copysign(x))


def _guess(right: Tensor) -> Tensor:
    """Eight bits of it, as a table gives."""
    return right * (1 + 2**-8)


def _rsqrt(x: Tensor) -> Tensor:
    guess = _guess(x.rsqrt())
    for _ in range(_terms(x, 2)):
        guess = guess + 0.5 * guess * (1 - x * guess * guess)
    return torch.where((x > 0) & x.isfinite(), guess, x.rsqrt())


def _sqrt(x: Tensor) -> Tensor:
    return torch.where((x > 0) & x.isfinite(), x * _rsqrt(x), x.sqrt())


def _reciprocal(x: Tensor) -> Tensor:
    guess = _guess(x.reciprocal())
    for _ in range(_terms(x, 2)):
        guess = guess + guess * (1 - x * guess)
    return torch.where((x.abs() > 1e-37) & (x.abs() < 1e37), guess, x.reciprocal())


@algorithm("exp")
def exp_by_powers_of_two(call: Invocation, shape: Shape) -> Tensor:
    """Scales the argument, takes a polynomial of its fraction, and flushes subnormal results."""
    return _approximated(call, _exp, lambda x, y: y)


@algorithm("log")
def log_by_series(call: Invocation, shape: Shape) -> Tensor:
    """Takes the exponent apart, and a series in (m - 1) / (m + 1) for the mantissa."""
    return _approximated(call, _log, lambda x, y: 1 / x)


@algorithm("sin", "cos")
def sine_by_quadrants(call: Invocation, shape: Shape) -> Tensor:
    """Reduces the angle by a two-part pi/2, and takes a polynomial. Huge angles go to the slow path."""
    turn = int(call.op == "cos")
    return _approximated(call, lambda x: _sin(x, turn), lambda x, y: -_sin(x) if turn else _sin(x, 1))


@algorithm("tanh")
def tanh_by_continued_fraction(call: Invocation, shape: Shape) -> Tensor:
    """Lambert's fraction near zero, and an exponential elsewhere. The slope is 1 / cosh(x)^2."""
    return _approximated(call, _tanh, lambda x, y: x.cosh() ** -2)


@algorithm("erf")
def erf_in_two_pieces(call: Invocation, shape: Shape) -> Tensor:
    """A series below 1, and a polynomial times a Gaussian above."""
    return _approximated(call, _erf, lambda x, y: 2 / math.sqrt(math.pi) * _exp(-x * x))


@algorithm("sigmoid")
def sigmoid_by_fast_exp(call: Invocation, shape: Shape) -> Tensor:
    """1 / (1 + exp(-x)) with the scaled exponential, which overflows to a result of zero."""
    return _approximated(call, lambda x: 1 / (1 + _exp(-x)), lambda x, y: y - y * y)


@algorithm("sqrt", "rsqrt", "reciprocal")
def root_by_newton(call: Invocation, shape: Shape) -> Tensor:
    """Refines a guess of eight bits by Newton's steps."""
    if call.op == "sqrt":
        return _approximated(call, _sqrt, lambda x, y: 0.5 / y)
    if call.op == "rsqrt":
        return _approximated(call, _rsqrt, lambda x, y: -0.5 * y * y * y)
    return _approximated(call, _reciprocal, lambda x, y: -y * y)
