"""The arithmetic that a correct kernel may use, and the error of a sum in it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from opconform.numerics.allowances import HALF_ACCUMULATE, TF32

HALVES = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT32_UNIT = 2.0**-24
#: A product of two operands, each cut to 10 bits of mantissa.
TF32_PRODUCT_ERROR = 2 * 2.0**-10

Bound = Tensor | float


@dataclass(frozen=True)
class Precision:
    """A kernel computes in float32 or better, and rounds once to `dtype`.

    `unit`, `tiny` and `largest` describe what it computes in: the unit roundoff, the smallest subnormal and the
    largest number. The `half_` pair describes a half `dtype`, and is 0 for any other. `product_error` and the
    `lenient_` pair are 0 unless a lower precision is allowed.
    """

    dtype: torch.dtype
    unit: float
    tiny: float
    largest: float
    half_unit: float
    half_tiny: float
    product_error: float
    lenient_unit: float
    lenient_tiny: float
    #: The half dtype of the call, in which a kernel may store values, though this result is perhaps wider.
    half: torch.dtype | None = None
    #: Whether sums in half may have overflowed. That excuses nothing in a result that is finite throughout.
    half_overflows: bool = False
    #: For a block of a large call: how many such blocks the kernel's sums run over.
    blocks: int = 1

    @property
    def smallest_normal(self) -> float:
        """Of what it computes in."""
        return self.tiny / self.unit

    @property
    def is_lenient(self) -> bool:
        return bool(self.product_error or self.lenient_unit)

    @property
    def has_statistics(self) -> bool:
        """Whether the errors of its sums are what a result shows. One last rounding to a half would drown them."""
        return not self.product_error and bool(self.lenient_unit or not self.half_unit)

    def sum_error(self, terms: Bound, magnitude: Tensor, exact: Tensor) -> Tensor:
        """How far a sum may stray from `exact`, in any order of addition.

        `magnitude` is the same sum over absolute values.
        """
        terms = terms * self.blocks
        scatter = self.unit * (4 + 2 * terms**0.5) + self.product_error
        drift = self.unit * terms / 2  # on constant data the roundings all lean one way
        error = scatter * magnitude + drift * exact.abs() + terms * (self.tiny + self.lenient_tiny)
        if not self.lenient_unit:
            return error
        likely = 6 * magnitude + (2 * terms**0.5 + _leaning(terms, magnitude, exact)) * exact.abs()
        return self.unless_half_overflow(error + self.lenient_unit * likely.minimum(terms * magnitude), magnitude)

    def scatter_error(self, counts: Tensor, magnitude: Tensor, exact: Tensor) -> Tensor:
        """`sum_error` where each element has its own number of terms. One term is a copy, and exact."""
        return self.sum_error(counts, magnitude, exact).masked_fill_(counts * self.blocks <= 1, 0)

    def typical_error(self, terms: int, magnitude: Tensor, exact: Tensor) -> Tensor:
        """About four times the root mean square error of the worst order of addition, on independent data."""
        error = self.unit * (2 * magnitude + terms**0.5 * exact.abs()) + terms * (self.tiny + self.lenient_tiny)
        if not self.lenient_unit:
            return error
        # Only twice: a half has few digits to give away.
        spread = 0.8 * magnitude + (1 + terms**0.5 / 3 + _leaning(terms, magnitude, exact)) * exact.abs()
        return error + self.lenient_unit * spread

    def unless_overflow(self, error: Tensor, largest_intermediate: Tensor) -> Tensor:
        """No bound holds where a correct kernel's own intermediate values may overflow."""
        return torch.where(largest_intermediate > self.largest, torch.inf, error)

    def unless_half_overflow(self, error: Tensor, largest_sum: Tensor) -> Tensor:
        """Nor where a sum that may be kept in half does not fit it."""
        return (
            torch.where(largest_sum > torch.finfo(self.dtype).max, torch.inf, error) if self.half_overflows else error
        )


def _leaning(terms: Bound, magnitude: Tensor, exact: Tensor) -> Tensor:
    """The roundings that lean one way: half of the terms where all share a sign, and next to none where they cancel."""
    return terms / 2 * (exact / magnitude).nan_to_num_(0, 0, 0).square_()


def rounding_of(dtype: torch.dtype) -> tuple[float, float]:
    """Its unit roundoff and its smallest subnormal."""
    info = torch.finfo(dtype)
    return info.eps / 2, info.smallest_normal * info.eps


@cache
def precision_for(
    dtype: torch.dtype, allowed: frozenset[str] = frozenset(), half: torch.dtype | None = None
) -> Precision:
    """For a result of this dtype. `half` is a half dtype among the inputs of a wider result, if there is one."""
    if dtype == torch.float64:  # twice its unit, since the reference errs as much as the kernel
        return Precision(dtype, 2.0**-52, 2.0**-1074, torch.finfo(dtype).max, 0, 0, 0, 0, 0)
    half_unit = half_tiny = 0.0
    if dtype in HALVES or dtype in FP8:
        half_unit, half_tiny = rounding_of(dtype)
    product_error = TF32_PRODUCT_ERROR if TF32 in allowed and dtype == torch.float32 else 0.0
    half = dtype if dtype in HALVES else half
    lenient = rounding_of(half) if half and HALF_ACCUMULATE in allowed else (0.0, 0.0)
    largest = torch.finfo(torch.float32).max
    return Precision(dtype, FLOAT32_UNIT, 2.0**-149, largest, half_unit, half_tiny, product_error, *lenient, half)
