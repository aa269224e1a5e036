"""Resampling filters, and how far their weights move when a coordinate is off."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor


@dataclass(frozen=True)
class Filter:
    """Functions of the distance from the sampling point, in pixels."""

    support: int
    weight: Callable[[Tensor], Tensor]
    #: The largest slope of `weight`.
    steepest: float
    #: Roundings in evaluating `weight`.
    roundings: int

    def uncertainty(self, distance: Tensor, doubt: Tensor, unit: float, lenient_unit: float) -> Tensor:
        """How far each weight may be off, where the coordinate is off by up to `doubt`."""
        return (distance < self.support + doubt) * (self.steepest * doubt + self.roundings * unit + lenient_unit)


def _cubic(x: Tensor, a: float) -> Tensor:
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return torch.where(x < 1, near, far) * (x < 2)


def cubic_slope(x: Tensor) -> Tensor:
    """The absolute slope of CUBIC."""
    return torch.where(x < 1, (3.75 * x - 4.5) * x, -0.75 * ((3 * x - 10) * x + 8)).abs() * (x < 2)


LINEAR = Filter(1, lambda x: (1 - x).clamp(min=0), 1.0, 1)
CUBIC = Filter(2, partial(_cubic, a=-0.75), 1.5, 24)
ANTIALIAS_CUBIC = Filter(2, partial(_cubic, a=-0.5), 1.5, 24)
LANCZOS = Filter(3, lambda x: x.sinc() * (x / 3).sinc() * (x < 3), 1.5, 24)
