"""The arithmetic of what torch builds from several kernels, each of which stores its result in a tensor."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opconform.cases.model import tensors_among
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.expected import Bounds, ErrorBound
from opconform.numerics.precision import Bound, Precision, precision_for, rounding_of


def stored_dtypes(run: Evaluation) -> set[torch.dtype]:
    """Those in which a step's result may be stored: the dtypes of the call's floating-point tensors."""
    return {each.dtype for each in tensors_among(run.real, Tensor).values() if each.is_floating_point()}


def half_rounding(dtypes: set[torch.dtype]) -> tuple[float, float]:
    """The largest unit roundoff and the largest smallest subnormal of the halves among them, or zeros."""
    roundings = [(0.0, 0.0), *(rounding_of(each) for each in dtypes if each.itemsize < 4)]
    return max(unit for unit, _ in roundings), max(tiny for _, tiny in roundings)


def working_precision(precision: Precision, dtypes: set[torch.dtype]) -> Precision:
    """A float64 result is no better than float32 if a narrower tensor has a part in it."""
    is_diluted = precision.dtype == torch.float64 and dtypes != {torch.float64}
    return replace(precision_for(torch.float32), blocks=precision.blocks) if is_diluted else precision


def with_stored_steps(bounds: Bounds, run: Evaluation) -> Bounds:
    """The same bounds, where every step may be rounded to the call's half dtype."""
    dtypes = stored_dtypes(run)
    unit, tiny = half_rounding(dtypes)

    def error(strict: ErrorBound, precision: Precision) -> Bound:
        return strict(replace(working_precision(precision, dtypes), lenient_unit=unit, lenient_tiny=tiny))

    return {name: replace(each, error=each.error and partial(error, each.error)) for name, each in bounds.items()}
