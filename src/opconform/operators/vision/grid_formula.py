"""`grid_sample` as a chain of steps, which bounds its second derivatives."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from opconform.numerics.estimate import Estimate

#: The cubic filter's parameter.
A = -0.75


def sampled(input: Estimate, grid: Estimate, mode: str, padding_mode: str, align_corners: bool | None) -> Estimate:
    sizes, points = input.shape[2:], grid.flatten(1, -2)
    axes = [
        _taps(points[..., -1 - position], size, mode, padding_mode, bool(align_corners))
        for position, size in enumerate(sizes)
    ]
    terms = []
    for taps in itertools.product(*axes):
        flat = torch.zeros_like(taps[0][0])
        for size, (pixels, _) in zip(sizes, taps):
            flat = flat * size + pixels
        values = input.flatten(2).gather(2, flat[:, None].expand(-1, input.shape[1], -1))
        terms.append(math.prod((weight[:, None] for _, weight in taps), start=values))
    return sum(terms[1:], terms[0]).view(*input.shape[:2], *grid.shape[1:-1])


def _taps(grid: Estimate, size: int, mode: str, padding: str, align: bool) -> list[tuple[Tensor, Estimate]]:
    """Along one axis, each tap's pixel and its weight."""
    coordinate = (grid + 1) * ((size - 1) / 2) if align else ((grid + 1) * size - 1) * 0.5
    if mode != "bicubic":
        coordinate = _padded(coordinate, size, padding, align)
    first = coordinate.value.floor()
    t = coordinate - Estimate.exact(first, grid.precision)
    weights = {0: 1 - t, 1: t}
    if mode == "bicubic":
        weights = {-1: _far(t + 1), 0: _near(t), 1: _near(1 - t), 2: _far(2 - t)}
    taps = []
    for step, weight in weights.items():
        pixel = Estimate.exact(first + step, grid.precision)
        place = _padded(pixel, size, padding, align).value.round() if mode == "bicubic" else pixel.value
        taps.append((place.clamp(0, size - 1).long(), weight.where((place >= 0) & (place < size), 0)))
    return taps


def _near(x: Estimate) -> Estimate:
    return (x * (A + 2) - (A + 3)) * x * x + 1


def _far(x: Estimate) -> Estimate:
    return (((x - 5) * x + 8) * x - 4) * A


def _padded(coordinate: Estimate, size: int, padding: str, align: bool) -> Estimate:
    if padding == "zeros":
        return coordinate
    low, span = (0.0, size - 1) if align else (-0.5, size)
    if padding == "reflection" and span:
        folds = ((coordinate.value - low) / span).floor()
        within = coordinate - low - folds * span
        coordinate = within.where(folds % 2 == 0, span - within) + low
    return coordinate.where((coordinate.value > 0) & (coordinate.value < size - 1), coordinate.value.clamp(0, size - 1))
