"""Compares one result tensor with its expectation."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from opconform.numerics.expected import Expected
from opconform.numerics.precision import FP8, HALVES, Bound, Precision

#: A result this far inside the quick bound is reported with that ratio, which overstates its closeness.
QUICK_CLOSENESS = 0.5
#: Fewer elements say nothing about an error's mean or spread.
STATISTICS_MINIMUM = 32
#: An error is gross above this share of the result's norm, or of one element's value and the typical one.
GROSS_NORM, GROSS_ELEMENT = 0.2, 0.5
#: An allowance checks too little where its bound is this share of the values, on average.
WIDE_ALLOWANCE = 0.5
#: A result whose error is below this share of its norm has no need of a half's wide bound, and passes.
NEARLY_EXACT = 2.0**-6
#: So many elements nearly always show that a bound excludes zero.
_SAMPLE = 64
_EXPONENT_BITS = np.int64(0x7FF0 << 48)


@dataclass
class Mismatch:
    """Where a result is wrong. The four tensors have the result's shape."""

    got: Tensor
    expected: Tensor
    bound: Tensor
    wrong: Tensor
    #: Set where each element is within its bound, but all of them together are not.
    statistic: str | None = None

    def excess(self) -> Tensor:
        """Error over bound. NaN and infinity rank first; with no bound, the largest error does."""
        error = (self.got.double() - self.expected.double()).abs()
        ratio = torch.where(self.bound > 0, error / self.bound, 1e30 * (1 + error))
        return torch.where(self.wrong, ratio.nan_to_num(math.inf, math.inf), 0)

    def relative_error(self) -> float:
        """The largest error over the largest value of either tensor. Infinite for a wrong NaN or infinity."""
        top = torch.finfo(self.got.dtype).max if self.got.is_floating_point() else math.inf
        got, expected = (each.double().numpy()[self.wrong.numpy()] for each in (self.got, self.expected))
        overflows = np.isinf(got) | np.isinf(expected)
        got, expected = got.clip(-top, top), expected.clip(-top, top)
        scale = np.maximum(np.maximum(np.abs(got), np.abs(expected)), min(largest(self.expected), top))
        with np.errstate(all="ignore"):
            shares = np.abs(got / scale - expected / scale)
        # A value on the brink of overflow is only a little off if it lands on the other side.
        if not np.isfinite(shares).all() or (shares[overflows] > GROSS_NORM).any():
            return math.inf
        return float(f"{shares.max(initial=0):.3g}")

    def is_gross(self) -> bool:
        error = torch.where(self.wrong, self.got.double() - self.expected.double(), 0)
        return _is_gross(error, self.expected.double(), self.got.dtype)


def largest(values: Tensor) -> float:
    """The largest finite magnitude."""
    return values.double().nan_to_num(0, 0, 0).abs().max().item() if values.numel() else 0.0


def _is_gross(error: Tensor, exact: Tensor, dtype: torch.dtype) -> bool:
    """Too large for any precision to excuse. A few steps of the subnormal range are not."""
    info = torch.finfo(dtype)
    error = (error.abs().nan_to_num(math.inf, math.inf) - 4 * info.smallest_normal * info.eps).clamp_(min=0)
    sizes = exact.nan_to_num(0, 0, 0).abs()
    typical = sizes.square().mean().sqrt()
    in_one_element = (error > GROSS_ELEMENT * sizes.maximum(typical)).any()
    return bool(in_one_element or error.square().mean().sqrt() > GROSS_NORM * typical)


@dataclass
class Comparison:
    #: The largest error beyond output rounding, as a share of its bound.
    closeness: float = 0.0
    mismatch: Mismatch | None = None
    undecided: str | None = None
    #: It is undecided because the result lies within a bound that checks nothing.
    vacuous: bool = False


def compare(
    got: Tensor,
    expected: Expected,
    precision: Precision,
    *,
    spread: bool = False,
    rounding: torch.dtype | None = None,
    for_a_pass: bool = True,
) -> Comparison:
    """Passes where `round(exact - error) <= got <= round(exact + error)`, rounding to `got`'s dtype or `rounding`.

    `spread` says that the inputs were independent, so that the error's mean and spread can be tested too.
    Unless it is `for_a_pass`, the bound may be one that checks nothing.
    """
    if got.numel() == 0:
        return Comparison()
    rounding = rounding or got.dtype
    if got.dtype in FP8 or got.dtype == torch.bool:  # torch computes little in these
        got = got.float() if got.dtype in FP8 else got.to(torch.uint8)
    if expected.error is None:
        comparison = _equal(got, expected.exact, rounding)
    else:
        with np.errstate(all="ignore"):
            comparison = _within(got, expected, precision, spread, rounding, for_a_pass)
    if comparison.mismatch is None:
        return comparison
    if expected.undecided is not None:
        return Comparison(undecided=expected.undecided)
    if expected.otherwise is not None:
        return compare(got, expected.otherwise(got, precision), precision, rounding=rounding)
    return comparison


def same_values(first: Tensor, second: Tensor) -> Tensor:
    """Elementwise equality under which NaN is itself."""
    return (first == second) | (first.isnan() & second.isnan())


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    if values.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        return values.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)
    return values.to(dtype)


def _equal(got: Tensor, exact: Tensor, rounding: torch.dtype) -> Comparison:
    target = _rounded(exact, rounding).to(got.dtype)
    if torch.equal(got, target) or (right := same_values(got, target)).all():
        return Comparison()
    return Comparison(mismatch=Mismatch(got, target, torch.zeros((), dtype=torch.float64).expand(got.shape), ~right))


def _array(bound: Bound) -> np.ndarray | float:
    return bound.numpy() if isinstance(bound, Tensor) else bound


def _within(
    got: Tensor, expected: Expected, precision: Precision, spread: bool, rounding: torch.dtype, for_a_pass: bool
) -> Comparison:
    assert expected.error is not None
    # NumPy from here on: its calls cost a fraction of torch's, and most tensors are tiny.
    values, exact = (got.float() if got.dtype in HALVES else got).numpy(), expected.exact.numpy()
    if not values.ndim:
        values, exact = values[None], exact[None]
    if rounding == torch.float32 and _is_correctly_rounded(values, exact):
        return Comparison()
    error = values.astype(np.float64)  # casting first is faster than subtracting mixed types
    error -= exact
    np.abs(error, out=error)
    if rounding in HALVES or rounding in FP8:
        error -= _half_spacing(np.minimum(np.abs(values), np.abs(exact)), rounding)
    elif not rounding.is_floating_point:
        error -= 0.5
    if error.max() <= 0:  # correctly rounded, so no bound is needed
        return Comparison()
    if expected.quick is not None:
        quick = np.asarray(_array(expected.quick(precision)))
        closeness = _largest_ratio(error, quick)
        if closeness <= QUICK_CLOSENESS and not _admits_zero(exact, quick):
            return Comparison(max(float(closeness), 0.0))
    bound = expected.error(precision)
    ratio = np.divide(error, _array(bound), out=error)
    closeness = ratio.max()
    if not closeness <= 1:
        comparison = _by_interval(got, expected.exact, bound, rounding, ratio)
    elif closeness == 0 and np.isinf(_array(bound)).all():
        comparison = _unbounded(got, expected.exact, rounding)
    elif spread and expected.typical is not None and precision.has_statistics and got.numel() >= STATISTICS_MINIMUM:
        comparison = Comparison(float(closeness), _by_statistics(got, expected.exact, expected.typical(precision)))
    elif spread and precision.product_error and got.numel() >= STATISTICS_MINIMUM:
        comparison = Comparison(max(float(closeness), 0.0), _by_scale(got, expected.exact, precision.product_error))
    else:
        comparison = Comparison(max(float(closeness), 0.0))
    if comparison.mismatch:
        return comparison
    if not for_a_pass:
        return Comparison()
    if comparison.undecided:
        reason = comparison.undecided
    elif _admits_zero(exact, np.asarray(_array(bound))):
        reason = "its bound is so wide on this data that an all-zero result would pass too"
    elif precision.is_lenient and _excuses_too_much(got, expected.exact, bound, rounding):
        reason = "the allowed precision leaves so few digits on this data that a gross error would pass too"
    else:
        return comparison
    if precision.lenient_unit and _is_nearly_exact(got, expected.exact, rounding):
        return Comparison(comparison.closeness)
    return (
        Comparison(undecided=reason, vacuous=True) if _equal(got, expected.exact, rounding).mismatch else Comparison()
    )


def _is_correctly_rounded(values: np.ndarray, exact: np.ndarray) -> bool:
    """Every bound admits that. The first elements nearly always show if it is not so."""
    parts = (values.flat[:_SAMPLE], exact.flat[:_SAMPLE]), (values, exact)
    return all((got == right.astype(np.float32)).all() for got, right in parts)


def _admits_zero(exact: np.ndarray, bound: np.ndarray) -> bool:
    """A bound that admits the negated result admits zero too. NaN and infinity say nothing either way."""
    if abs(exact.item(0)) > bound.item(0):
        return False
    if bound.shape != exact.shape:
        bound = np.broadcast_to(bound, exact.shape)
    for sizes, limits in ((exact.flat[:_SAMPLE], bound.flat[:_SAMPLE]), (exact, bound)):
        if (np.abs(sizes) > limits).any():
            return False
    return True


def _excuses_too_much(got: Tensor, exact: Tensor, error: Bound, rounding: torch.dtype) -> bool:
    bound = torch.as_tensor(error, dtype=torch.float64).expand(got.shape)
    if not (finite := exact.to(rounding).double().isfinite()).all():
        if (got.isfinite() & ~finite & bound.isinf()).any():
            return True
        got, exact, bound = got[finite], exact[finite], bound[finite]
    bounded = bound.isfinite()
    is_wide = bound[bounded].sum() > WIDE_ALLOWANCE * exact[bounded].abs().sum()
    return bool(is_wide) or _is_gross(got - exact, exact, rounding)


def _is_nearly_exact(got: Tensor, exact: Tensor, rounding: torch.dtype) -> bool:
    error = got - exact
    return bool(error.norm() < NEARLY_EXACT * exact.norm()) and not _is_gross(error, exact, rounding)


def _largest_ratio(error: np.ndarray, bound: np.ndarray) -> float:
    """Where one bound serves whole planes, only each plane's largest error needs dividing."""
    if error.size > 1024 * bound.size:
        shared = tuple(axis for axis in range(-error.ndim, 0) if axis < -bound.ndim or bound.shape[axis] == 1)
        error = error.max(shared, keepdims=True)
    return (error / bound).max()


def _half_spacing(size: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """Half the gap between neighbouring values of `dtype`, at a float64 magnitude."""
    info = torch.finfo(dtype)
    power_of_two = (size.view(np.int64) & _EXPONENT_BITS).view(np.float64)
    return np.maximum(power_of_two, info.smallest_normal) * (info.eps / 2)


def _by_interval(got: Tensor, exact: Tensor, error: Bound, rounding: torch.dtype, ratio: np.ndarray) -> Comparison:
    """The rule itself, which also settles overflow, NaN and bounds of zero."""
    bound = torch.as_tensor(error, dtype=torch.float64).nan_to_num(math.inf, math.inf).expand(got.shape)
    free = bound.isinf()
    if free.all():
        return _unbounded(got, exact, rounding)
    low, high = (_rounded(end, rounding).to(got.dtype) for end in (exact - bound, exact + bound))
    inside = torch.from_numpy(ratio <= 1).reshape(got.shape)
    right = inside | ((low <= got) & (got <= high)) | (got.isnan() & exact.isnan()) | free
    if right.all():
        return Comparison(float(np.clip(ratio[np.isfinite(ratio)], 0, 1).max(initial=0)))
    return Comparison(mismatch=Mismatch(got, exact, bound, ~right))


def _unbounded(got: Tensor, exact: Tensor, rounding: torch.dtype) -> Comparison:
    if _equal(got, exact, rounding).mismatch is None:
        return Comparison()
    return Comparison(undecided="no error bound holds for this data: a correct kernel may overflow or lose every digit")


def _by_statistics(got: Tensor, exact: Tensor, typical: Bound) -> Mismatch | None:
    """Errors that each stay inside the worst case, yet are too large or lean one way on the whole."""
    right = exact.numpy()
    errors = ((got.float() if got.dtype in HALVES else got).numpy() - right) / _array(typical)
    spread = math.sqrt(np.square(errors).sum() / errors.size)
    lean = max((errors * np.sign(right)).sum(), errors.sum(), key=abs) / errors.size
    if spread > 1:
        statistic = f"the error's root mean square is {spread:.3g} times its limit"
    elif abs(lean) > 0.5:
        statistic = f"the error leans one way: its mean is {abs(lean) / 0.5:.3g} times its limit"
    else:
        return None
    scale = torch.as_tensor(typical, dtype=torch.float64).expand(got.shape)
    return Mismatch(got, exact, scale / 2, torch.from_numpy(np.abs(errors) > 0.5), statistic)


def _by_scale(got: Tensor, exact: Tensor, product_error: float) -> Mismatch | None:
    """Short operands scatter a result widely, but scale the whole of it by no more than one product's error."""
    error, power = got - exact, exact.square().sum()
    factor = (error * exact).sum() / power
    scatter = (error - factor * exact).abs().max() / power.sqrt()
    if not abs(factor) > (limit := 2 * product_error + 4 * scatter):
        return None
    bound = limit * exact.abs()
    return Mismatch(got, exact, bound, error.abs() > bound, f"the result as a whole is scaled by {1 + factor:.4g}")
