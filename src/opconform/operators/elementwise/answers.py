"""Where an operator has further right answers. Each function takes the float64 operands, and marks what is right."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from opconform.numerics.compare import same_values
from opconform.numerics.estimate import ULPS
from opconform.numerics.precision import Precision

#: Takes the kernel's result, the precision and the operands.
AlsoRight = Callable[..., Tensor]


def _one_of(got: Tensor, *answers: Tensor) -> Tensor:
    return reduce(torch.logical_or, (same_values(got, each.to(got.dtype)) for each in answers))


def _between(got: Tensor, whole: Callable[[Tensor], Tensor], quotient: Tensor, slack: Tensor) -> Tensor:
    low, high = (whole(quotient + side * slack).to(got.dtype) for side in (-1, 1))
    return (slack > 0) & (low <= got) & (got <= high) & (got == got.trunc())


def _is_countable(quotient: Tensor, precision: Precision) -> Tensor:
    """Whether a division's error stays well below one."""
    return quotient.abs() * precision.unit < 1 / 8


def truncated(got: Tensor, precision: Precision, a: Tensor, b: Tensor) -> Tensor:
    """The quotient is rounded before it is truncated. A whole one is exact, unless the divisor is a number."""
    quotient = a / b
    slack = quotient.abs() * (2 * ULPS["reciprocal"] * precision.unit + precision.half_unit + precision.lenient_unit)
    is_exact = (quotient == quotient.trunc()) & _is_countable(quotient, precision) & (b.dim() > 0)
    return _between(got, torch.trunc, quotient, slack.masked_fill(is_exact, 0))


def floored(got: Tensor, precision: Precision, a: Tensor, b: Tensor) -> Tensor:
    """It is Python's floor division, which has one answer as long as whole numbers can be told apart."""
    quotient = a / b
    slack = quotient.abs() * (2 * ULPS["reciprocal"] * precision.unit + 3 * precision.lenient_unit)
    is_exact = _is_countable(quotient, precision) & (not precision.lenient_unit)
    return _between(got, torch.floor, quotient, slack.masked_fill(is_exact, 0))


def root(got: Tensor, precision: Precision, x: Tensor, e: Tensor) -> Tensor:
    """At -0 and -inf a square root differs from C's pow, and torch takes either for an exponent of a half."""
    as_root = torch.where(e > 0, x.sqrt(), x.rsqrt())
    return (e.abs() == 0.5) & ((x == 0) | x.isinf()) & _one_of(got, as_root, x.abs().pow(e))


def interpolated(got: Tensor, precision: Precision, a: Tensor, b: Tensor, w: Tensor) -> Tensor:
    """An infinity stays or becomes NaN, by the form of the sum. A weight of 0 or 1 may pick its end."""
    forms = (a + w * (b - a), b - (b - a) * (1 - w), (1 - w) * a + w * b)
    at_an_end = ((w == 0) & _one_of(got, a)) | ((w == 1) & _one_of(got, b))
    return ~(a.isfinite() & b.isfinite() & w.isfinite()) & (_one_of(got, *forms) | at_an_end)
