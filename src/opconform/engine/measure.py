"""Measures a result's errors for `--metrics`, whole or block by block."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opconform.numerics.compare import same_values
from opconform.results.metrics import Metrics, Standards
from opconform.tensors.values import DTYPE_NAMES

#: Keeps a relative error finite where the reference is zero. It is part of the standards' definition.
NEAR_ZERO = 1e-7


class ErrorSums(NamedTuple):
    """Of one block of a result."""

    dtype: str
    elements: int
    non_finite: int
    max_abs: float
    mare: float
    relative: float
    squares: float
    #: These stay zero for a dtype that the standards do not name.
    max_abs_ulps: float = 0.0
    matched: int = 0
    ulps: float = 0.0
    beyond_ulps: int = 0


def error_sums(got: Tensor, exact: Tensor, standards: Standards) -> ErrorSums:
    """`got` has at least one element."""
    values, right = got.double().flatten(), exact.double().flatten()
    finite = values.isfinite() & right.isfinite()
    rounded = right.to(got.dtype).double() if got.is_floating_point() else right  # it may rightly overflow
    odd = ~finite & ~same_values(values, rounded)
    error, size = torch.where(finite, (values - right).abs(), 0), torch.where(finite, right.abs(), 0)
    relative, dtype = error / (size + NEAR_ZERO), DTYPE_NAMES[got.dtype]
    max_abs, mare, total, squares = map(float, (error.max(), relative.max(), relative.sum(), error.square().sum()))
    sums = ErrorSums(dtype, len(error), int(odd.sum()), max_abs, mare, total, squares)
    if (limits := standards.for_dtype(dtype)) is None:
        return sums
    info = torch.finfo(got.dtype)
    # As in msprobe, the ulp at zero is that at one.
    binade = torch.where(size == 0, 1, size).clamp(min=info.smallest_normal).log2().floor().exp2()
    ulps = error / (binade * info.eps)
    return sums._replace(
        max_abs_ulps=float(ulps[error.argmax()]),
        matched=int((~odd & (error <= limits.atol + limits.rtol * size)).sum()),
        ulps=float(ulps.sum()),
        beyond_ulps=int((odd | (ulps > limits.ulps)).sum()),
    )


def combined(blocks: Sequence[ErrorSums], standards: Standards) -> Metrics:
    worst, count = max(blocks, key=lambda block: block.max_abs), sum(block.elements for block in blocks)

    def mean(field: str) -> float:
        return sum(getattr(block, field) for block in blocks) / count

    figures = [worst.max_abs, mean("relative"), max(block.mare for block in blocks), math.sqrt(mean("squares"))]
    if standards.for_dtype(worst.dtype):
        figures += [mean("matched"), worst.max_abs_ulps, mean("ulps"), mean("beyond_ulps")]
    stored = (min(figure, sys.float_info.max) for figure in figures)  # JSON has no infinity
    return Metrics(worst.dtype, count, sum(block.non_finite for block in blocks), *stored)
