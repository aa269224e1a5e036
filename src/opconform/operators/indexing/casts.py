"""The reference of `copy_`, which is also the cast between any two dtypes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.numerics.compare import same_values
from opconform.numerics.evaluation import Evaluation, Operands
from opconform.numerics.expected import Expected
from opconform.numerics.precision import Precision
from opconform.operators.indexing.copies import Copies

#: Beyond this a value rounds past the largest float8_e4m3fn, which has no infinity.
_E4M3_OVERFLOW = 464


def rounded_to_odd(values: Tensor) -> Tensor:
    """float64 as float32, such that rounding it on to a narrower dtype is as good as rounding once."""
    nearest = values.float()
    bits = nearest.view(torch.int32) - (nearest.double().abs() > values.abs()).int()
    return torch.where((nearest.double() != values) & nearest.isfinite(), (bits | 1).view(torch.float32), nearest)


class CastReference(Copies):
    def check(self, operands: Operands) -> None:
        """Any dtype may be copied into any other."""

    def compute(self, args: Arguments) -> Any:
        return args["input"].clone().copy_(args["src"])

    def half_roundings(self, run: Evaluation, name: str) -> int:
        """Autograd casts the incoming gradient to the source's dtype, and only then sums what was broadcast."""
        return int(name == "src" and run.real[name].dtype != run.dtype and run.real[name].shape != run.gradient.shape)

    def expected_output(self, run: Evaluation) -> Expected:
        exact = run.results[OUTPUT]
        if not isinstance(run.real["src"], Tensor) or run.dtype == torch.bool:
            return Expected(exact)
        if run.dtype.is_floating_point:
            return Expected(exact, otherwise=partial(_by_any_route, run))
        if not run.real["src"].is_floating_point():
            return Expected(exact)
        limits, whole = torch.iinfo(run.dtype), run.args["src"].trunc()
        fits = (whole >= limits.min) & (whole < float(limits.max + 1))
        if not fits.any():
            return Expected(exact, undecided="no value fits the integer dtype, and such a cast is undefined")
        return Expected(exact, otherwise=lambda got, precision: Expected(torch.where(fits, exact, got)))


def _by_any_route(run: Evaluation, got: Tensor, precision: Precision) -> Expected:
    """A wide value may be rounded once, or to float32 first as torch does."""
    exact, source = run.results[OUTPUT], run.real["src"].contiguous()
    right = torch.zeros(got.shape, dtype=torch.bool)
    for route in (source, rounded_to_odd(exact)) if run.dtype.itemsize < 4 else (source,):
        right |= same_values(got.double(), route.to(run.dtype).double())
    if run.dtype == torch.float8_e4m3fn:  # torch gives the largest value, and its older versions NaN
        saturated = exact.sign() * torch.finfo(run.dtype).max
        right |= (exact.abs() > _E4M3_OVERFLOW) & (got.isnan() | (got == saturated))
    return Expected(torch.where(right, got.double(), exact))
