"""`grid_sample`. As in resizing, an uncertain coordinate makes uncertain weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.lazy import lazy
from opconform.numerics.bounds import exactly, undecided
from opconform.numerics.compare import same_values
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision, precision_for
from opconform.numerics.steps import Steps
from opconform.operators.reach import in_planes
from opconform.operators.reference import Reference
from opconform.operators.vision.filters import CUBIC, LINEAR, cubic_slope
from opconform.operators.vision.grid_formula import sampled
from opconform.operators.vision.resize_bounds import SURE_WEIGHT

#: A coordinate that is uncertain by this many pixels could read anything.
LOST = 0.25
#: The largest second derivative of the cubic filter.
CUBIC_CURVATURE = 4.5
_OTHER_PIXEL = "it read another pixel, as a coordinate in half precision may, and so may a fault"


class GridSampleReference(Reference):
    def moves_data(self, args: Arguments) -> bool:
        return args["mode"] == "nearest"

    def expect(self, operands: Operands) -> Bounds:
        if operands.wrt and not operands.finite and not operands.args["grid"].isfinite().all():
            return self.expect_without_backward(operands, "the grid is not finite")
        return super().expect(operands)

    def surely_reached(self, run: Evaluation, marks: Tensor) -> Tensor | bool:
        return run.changed(input=marks.double())[OUTPUT].abs() > SURE_WEIGHT

    def may_reach(self, run: Evaluation, marks: Tensor, spoilt: Tensor) -> Tensor | bool:
        return in_planes(marks, 2, spoilt.dim())

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        if "grid" not in run.wrt:
            return super().second_bounds(run, directions, exact)
        if self.moves_data(run.args):  # nothing depends on the grid smoothly
            by_input = super().second_bounds(replace(run, wrt=run.wrt[:-1]), directions, exact)
            return exactly(exact) | by_input
        taps = _Taps(run, precision_for(run.dtype))
        if any(((axis.coordinate - axis.coordinate.round()).abs() <= axis.doubt).any() for axis in taps.axes):
            return undecided(exact, "a point lies on a pixel's centre, where the second derivative jumps")
        return Steps(sampled).second_bounds(run, directions, exact)

    def bounds(self, run: Evaluation) -> Bounds:
        def error(name: str, precision: Precision) -> Tensor:
            if precision not in taps:
                taps[precision] = _Taps(run, precision)
            each = taps[precision]
            return {OUTPUT: each.output, "input": each.input, "grid": each.grid}[name]().view(run.results[name].shape)

        taps: dict[Precision, _Taps] = {}
        bounds = {name: Expected(exact, partial(error, name)) for name, exact in run.results.items()}
        if self.moves_data(run.args):
            bounds[OUTPUT] = Expected(run.results[OUTPUT], otherwise=partial(_either_neighbour, run))
            if "grid" in run.wrt:
                bounds["grid"] = Expected(run.results["grid"])
        return bounds


def _either_neighbour(run: Evaluation, got: Tensor, precision: Precision) -> Expected:
    right = _is_a_neighbour(run, got, precision_for(precision.dtype))
    may_be_right = precision.lenient_unit and _is_a_neighbour(run, got, precision).all()
    return Expected(
        torch.where(right, got.double(), run.results[OUTPUT]), undecided=_OTHER_PIXEL if may_be_right else None
    )


def _is_a_neighbour(run: Evaluation, got: Tensor, precision: Precision) -> Tensor:
    taps = _Taps(run, precision)
    inside = taps.combine([axis.inside.double() for axis in taps.axes])[:, None] > 0
    candidates = torch.where(inside, taps.gather(run.args["input"]), 0)
    return (same_values(candidates, got.double().flatten(2)[..., None]).any(-1) | taps.lost).view(got.shape)


class _Axis(NamedTuple):
    """Tensors [batch, point, tap]. Weights are absolute, and 0 for a tap that reads the zero padding."""

    pixels: Tensor
    inside: Tensor
    least: Tensor
    most: Tensor
    distance: Tensor
    #: [batch, point, 1]: the coordinate before any padding, and how far it may be off.
    coordinate: Tensor
    doubt: Tensor


def _reflect(position: Tensor, size: int, align_corners: bool) -> Tensor:
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    folded = span - ((position - low).remainder(2 * span) - span).abs() + low if span else position * 0
    return folded.clamp(0, size - 1)


def _half_doubt(coordinate: Tensor, grid: Tensor, size: int, padding: str, p: Precision) -> Tensor:
    """What a coordinate loses if each step to it is rounded to half: a shift and a scaling, in either order."""
    shifted, scaled = coordinate.abs() + 0.5, grid.abs() * (size / 2)
    doubt = p.lenient_unit * (
        shifted + shifted.maximum(scaled) + coordinate.abs() * (2 if padding == "reflection" else 1)
    )
    far_outside = (coordinate + doubt < -2) | (coordinate - doubt > size + 1)
    return doubt if padding == "reflection" else doubt.masked_fill_(far_outside, 0)


class _Taps:
    """The pixels that each grid point may read."""

    def __init__(self, run: Evaluation, precision: Precision) -> None:
        self.run, self.precision = run, precision
        self.mode, self.align = run.args["mode"], bool(run.args["align_corners"])
        self.sizes = run.args["input"].shape[2:]
        grid = run.args["grid"].flatten(1, -2)
        self.axes = [self._axis(grid[..., -1 - position, None], size) for position, size in enumerate(self.sizes)]
        #: [batch, 1, point]
        self.lost = torch.cat([axis.doubt for axis in self.axes], -1).amax(-1)[:, None] >= LOST
        self.terms = (4 if self.mode == "bicubic" else 2) ** len(self.sizes)

    def _axis(self, grid: Tensor, size: int) -> _Axis:
        padding, p = self.run.args["padding_mode"], self.precision
        coordinate = (grid + 1) * ((size - 1) / 2) if self.align else ((grid + 1) * size - 1) / 2
        extent = (grid.abs() + 1) * size
        exact = ((grid * 2048).frac() == 0) & (extent < 4096)
        if padding != "reflection":  # far outside, it no longer matters where
            extent = extent.clamp(max=4 * size + 16)
        doubt = (2 * p.unit * (extent + 2)).masked_fill_(exact, 0)

        if p.lenient_unit:
            doubt += _half_doubt(coordinate, grid, size, padding, p)

        def padded(position: Tensor) -> Tensor:
            if padding == "reflection":
                return _reflect(position, size, self.align)
            return position.clamp(0, size - 1) if padding == "border" else position

        centre = coordinate if self.mode == "bicubic" else padded(coordinate)
        if self.mode == "nearest":
            taps = distance = torch.cat([centre - doubt, centre + doubt], -1).round()
            same = (taps[..., :1] == taps[..., 1:]).double()
            least, most = torch.cat([same, 0 * same], -1), torch.cat([torch.ones_like(same), 1 - same], -1)
        else:
            kind = CUBIC if self.mode == "bicubic" else LINEAR
            taps = (centre - doubt).floor() + torch.arange(1 - kind.support, kind.support + 2)
            distance = (taps - centre).abs()
            least = kind.weight(distance).abs()
            most = least + kind.uncertainty(distance, doubt, p.unit, math.ceil(kind.roundings / 2) * p.lenient_unit)
        taps = padded(taps)
        pixels = taps.clamp(0, size - 1)
        inside = pixels == taps
        return _Axis(pixels.long(), inside, least * inside, most * inside, distance, coordinate, doubt)

    @staticmethod
    def combine(per_axis: Sequence[Tensor]) -> Tensor:
        """The product for every combination of taps."""
        product = per_axis[0]
        for factor in per_axis[1:]:
            product = (product[..., None] * factor[..., None, :]).flatten(-2)
        return product

    @lazy
    def elements(self) -> Tensor:
        """[batch, channel, point * tap]: where each tap lies in its flattened plane."""
        flat = self.axes[0].pixels
        for size, axis in zip(self.sizes[1:], self.axes[1:]):
            flat = (flat[..., None] * size + axis.pixels[..., None, :]).flatten(-2)
        return flat.flatten(1)[:, None].expand(-1, self.run.args["input"].shape[1], -1)

    def gather(self, image: Tensor) -> Tensor:
        """[batch, channel, point, tap]"""
        return image.flatten(2).gather(2, self.elements).unflatten(2, (self.lost.shape[2], -1))

    @lazy
    def tap_sizes(self) -> Tensor:
        return self.gather(self.run.args["input"].abs())

    @lazy
    def weights(self) -> tuple[Tensor, Tensor]:
        """The least and the most, as [batch, 1, point, tap]."""
        least, most = zip(*((axis.least, axis.most) for axis in self.axes))
        return self.combine(least)[:, None], self.combine(most)[:, None]

    @lazy
    def gradient_sizes(self) -> Tensor:
        return self.run.gradient.abs().flatten(2)[..., None]

    def output(self) -> Tensor:
        least, most = ((self.tap_sizes * weights).sum(-1) for weights in self.weights)
        error = self.precision.sum_error(self.terms, most, self.run.results[OUTPUT].flatten(2)) + (most - least)
        return self.precision.unless_overflow(error, 4 * most).masked_fill_(self.lost, math.inf)

    def input(self) -> Tensor:
        exact = self.run.results["input"].flatten(2)

        def scatter(terms: Tensor) -> Tensor:
            return torch.zeros_like(exact).scatter_add_(2, self.elements, terms.flatten(2).expand_as(self.elements))

        least, most = (scatter(self.gradient_sizes * weights) for weights in self.weights)
        counts = scatter((self.weights[1] > 0).double())
        summing = self.precision.scatter_error if self.mode == "nearest" else self.precision.sum_error
        return (summing(counts, most, exact) + (most - least)).masked_fill_(self.lost.any(2, keepdim=True), math.inf)

    def grid(self) -> Tensor:
        p, exact = self.precision, self.run.results["grid"].flatten(1, -2)
        products = (self.tap_sizes * self.gradient_sizes).sum(1)
        errors = []
        for position, (size, axis) in enumerate(zip(self.sizes, self.axes)):
            if self.mode == "bicubic":
                slope = cubic_slope(axis.distance)
                slack = CUBIC_CURVATURE * axis.doubt + CUBIC.roundings * (p.unit + p.lenient_unit / 2)
                slopes = (slope, slope + slack * (axis.distance <= 2 + axis.doubt))
            else:
                slopes = ((axis.distance <= 1 + axis.doubt).double(),) * 2
            sums = []
            for weights, slope in zip(([each.least for each in self.axes], [each.most for each in self.axes]), slopes):
                weights[position] = slope * axis.inside * ((size - self.align) / 2)
                sums.append((products * self.combine(weights)).sum(-1))
            least, most = sums
            terms = self.terms * self.run.args["input"].shape[1]
            error = p.sum_error(terms, most, exact[..., -1 - position]) + (most - least) + self._kinks(position)
            errors.append(p.unless_overflow(error, 4 * most))
        return torch.stack(errors[::-1], -1).masked_fill_(self.lost.transpose(1, 2), math.inf)

    def _kinks(self, position: int) -> Tensor | float:
        """On a pixel's centre the slope jumps, and a kernel may take either side."""
        axis, grid, column = self.axes[position], self.run.args["grid"], -1 - position
        on_kink = ((axis.coordinate - axis.coordinate.round()).abs() <= axis.doubt)[..., 0]
        if self.mode == "bicubic" or not on_kink.any():
            return 0.0
        step = torch.zeros_like(grid)
        step[..., column] = 16 * self.precision.unit * (grid[..., column].abs() + 2)
        if self.precision.lenient_unit:
            step[..., column] += (2 * axis.doubt / max(self.sizes[position] - self.align, 1)).view(grid.shape[:-1])
        sides = (self.run.changed(grid=grid + sign * step)["grid"] - self.run.results["grid"] for sign in (-1, 1))
        return torch.maximum(*(side[..., column].abs() for side in sides)).flatten(1) * on_kink
