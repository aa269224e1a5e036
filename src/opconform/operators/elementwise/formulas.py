"""The steps that an `Estimate` lacks. Their derivatives are arranged as autograd arranges them on every device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from opconform.numerics.estimate import ULPS, Estimate, Pullback, is_below

Formula = Callable[..., Estimate]

#: More ulps for each unit of exponent * log(base): those of `log`, of the product, and of scaling it for `exp2`.
_POWER_GROWTH = ULPS["log"] + 2


def _step(like: Estimate, value: Tensor, error: Tensor, *sources: tuple[Estimate, Pullback]) -> Estimate:
    return like._step(value, error, *sources)


def _ulps(like: Estimate, ulps: Tensor | float) -> Tensor | float:
    """As a share of the value."""
    return 2 * ulps * like.precision.unit + like.precision.lenient_unit


def _unless_overflow(result: Estimate, *intermediates: Tensor) -> Estimate:
    """A value that the result's own step holds on its way must fit what the kernel computes in."""
    top = torch.finfo(torch.float64 if result.precision.dtype == torch.float64 else torch.float32).max
    if all(is_below(each, top) for each in intermediates):
        return result
    size = reduce(torch.maximum, (each.abs() for each in intermediates))
    return result.widened(torch.where(size > top, math.inf, 0))


def _in_any_order(*orders: Estimate, sources: Sequence[tuple[Estimate, Pullback]] = ()) -> Estimate:
    """One value in several arrangements, which overflow and underflow at other places. The first is autograd's."""
    first, error = orders[0], reduce(torch.maximum, (each.error for each in orders))
    return Estimate(first.value, error, first.precision, sources or [(first, lambda g: g)])


def _is_one(number: Estimate) -> bool:
    return number.value.item() == 1


def add(a: Estimate, b: Estimate, alpha: Estimate) -> Estimate:
    if _is_one(alpha):
        return a + b
    scaled = b * alpha
    return _unless_overflow(a + scaled, scaled.value)


def divide(a: Estimate, b: Estimate) -> Estimate:
    value = a.value / b.value
    size = value.abs()
    inherited = ((a.error + size * b.error) / (b.value.abs() - b.error).clamp(min=0)).nan_to_num(math.inf, math.inf)

    def by_divisor(g: Estimate) -> Estimate:
        return -_in_any_order(g * divide(quotient, b), divide(g, b) * quotient, divide(divide(g * a, b), b))

    error = inherited + _ulps(a, ULPS["reciprocal"]) * size
    quotient: Estimate = _step(a, value, error, (a, lambda g: divide(g, b)), (b, by_divisor))
    if b.shape:
        return quotient
    # CUDA multiplies by the reciprocal of a number, which may be subnormal or overflow.
    return _unless_overflow(quotient.widened(a.value.abs().nan_to_num(0, 0, 0) * a.precision.tiny), 1 / b.value)


def power(x: Estimate, e: Estimate) -> Estimate:
    """A kernel may take exp(e * log(x)), so the error grows with that product. The result may be flushed to zero."""
    value, logarithm = x.value.pow(e.value), x.value.abs().log().abs().nan_to_num(0, 0, 0)
    strength = e.value.abs().nan_to_num(0, 0, 0)
    shift = strength * (x.error / x.value.abs()).nan_to_num(0, 0, 0) + logarithm * e.error
    share = _ulps(x, ULPS["pow"] + _POWER_GROWTH * strength * logarithm) + shift.expm1()

    def by_base(g: Estimate) -> Estimate:
        lower, is_exact = e - 1, (e.value.abs() <= 64) & (e.value % 0.5 == 0)
        lower.error = torch.where(is_exact, e.error, lower.error)
        return (g * (e * power(x, lower))).where(e.value != 0, 0)

    def by_exponent(g: Estimate) -> Estimate:
        return g * (result * x.log()).where((x.value != 0) | (e.value < 0), 0)

    error = (share * value.abs()).where(value != 0, 0) + x.precision.smallest_normal
    result: Estimate = _step(x, value, error, (x, by_base), (e, by_exponent))
    return result


def function(value: Callable[[Estimate], Estimate], slope: Callable[[Estimate, Estimate], Estimate]) -> Formula:
    """A function of one operand. `slope` takes that and the result, as autograd does.

    A backward kernel may instead take its slope from another function of the library, such as `pow` or `cosh`.
    """

    def formula(x: Estimate) -> Estimate:
        def pullback(g: Estimate) -> Estimate:
            term = g * slope(x, result)
            share = _ulps(x, ULPS["pow"]) + x.precision.lenient_unit  # its result may be rounded, and then squared
            return term.widened(share * term.value.abs().nan_to_num(0, 0, 0))

        y = value(x.detach())
        result: Estimate = Estimate(y.value, y.error, y.precision, [(x, pullback)])
        return result

    return formula


def lerp(a: Estimate, b: Estimate, w: Estimate) -> Estimate:
    """From the start, from the end, or as a weighted sum. None of those takes more than four roundings of `size`."""
    span = a.value.abs() + b.value.abs()
    size = span * (1 + w.value.abs())
    error = 4 * a.unit * size + span * w.error + 2 * a.precision.tiny
    rest = 1 - w.value  # taken from the weight as it was given, so its rounding goes by its own size
    rounding = a.precision.lenient_unit * rest.abs() + 2 * a.precision.unit * (1 + w.value.abs())
    sources: list[tuple[Estimate, Pullback]] = [
        (a, lambda g: g * _step(a, rest, rounding, (w, Estimate.neg))),
        (b, lambda g: g * w),
        (w, lambda g: g * (b - a)),
    ]
    return _unless_overflow(_step(a, torch.lerp(a.value, b.value, w.value), error, *sources), size)


def addcmul(x: Estimate, a: Estimate, b: Estimate, value: Estimate) -> Estimate:
    def times(factor: Estimate) -> Pullback:
        return lambda g: _in_any_order(g * (factor * value), g * value * factor)

    scaled, plain = a * value, a * b
    term = _in_any_order(scaled * b, plain * value, sources=[(a, times(b)), (b, times(a))])
    return _unless_overflow(x + term, scaled.value, plain.value, term.value)


def addcdiv(x: Estimate, a: Estimate, b: Estimate, value: Estimate) -> Estimate:
    def by_dividend(g: Estimate) -> Estimate:
        return _in_any_order(g * divide(value, b), divide(g * value, b))

    def by_divisor(g: Estimate) -> Estimate:
        return -_in_any_order(g * divide(scaled, b * b), g * value * divide(plain, b))

    scaled, plain = a * value, divide(a, b)
    term = _in_any_order(divide(scaled, b), plain * value, sources=[(a, by_dividend), (b, by_divisor)])
    return _unless_overflow(x + term, scaled.value, plain.value, term.value)


def selection(select: Callable[..., Tensor]) -> Formula:
    """For a function that copies an operand, perhaps negated. Each operand gets the share that autograd gives it."""

    def formula(*operands: Estimate | None) -> Estimate:
        tracked = [each for each in operands if each is not None and each.is_tracked]
        with torch.enable_grad():
            leaves = [None if x is None else x.value.detach().requires_grad_(x.is_tracked) for x in operands]
            value = select(*leaves)
            shares = torch.autograd.grad(
                value.sum(), [each for each in leaves if each is not None and each.requires_grad]
            )
        sources = [(each, _scaling(share)) for each, share in zip(tracked, shares)]
        return Estimate(value.detach(), torch.zeros_like(value), tracked[0].precision, sources)

    return formula


def _scaling(share: Tensor) -> Pullback:
    """By 0, 1, -1 or a half, which is exact unless it makes a subnormal."""

    def pullback(g: Estimate) -> Estimate:
        error = g.error * share.abs() + (share == 0.5) * share * 2 * (g.precision.tiny + g.precision.lenient_tiny)
        return Estimate(g.value * share, error, g.precision, [(g, pullback)])

    return pullback
