"""`interpolate` and its older names. A kernel's source coordinates are uncertain, and so are its weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.declaration.readers import per_axis
from opconform.numerics.bounds import exactly, undecided
from opconform.numerics.compare import same_values
from opconform.numerics.evaluation import Evaluation, Operands
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import FLOAT32_UNIT, Precision, precision_for
from opconform.operators.pool.average_bounds import adaptive_average
from opconform.operators.reach import in_tiles
from opconform.operators.reference import Reference
from opconform.operators.vision.filters import ANTIALIAS_CUBIC, CUBIC, LANCZOS, LINEAR
from opconform.operators.vision.resize_spec import WEIGHTED_MODES, Resize

#: Weight matrices with more entries than this are kept sparse.
DENSE_LIMIT = 2**14
#: A weight above this is no rounding error, so a NaN under it must show.
SURE_WEIGHT = 0.05


class ResizedAxis(NamedTuple):
    size: int
    out: int
    scale: float  # input pixels for each output pixel
    mode: str
    align_corners: bool
    antialias: bool


class Weights(NamedTuple):
    """Matrices [output, input] along one axis."""

    signed: Tensor
    least: Tensor  # absolute
    most: Tensor  # with their uncertainty
    taps: int  # the most in a row
    readers: int  # the most in a column


class ResizeReference(Reference):
    operator: Resize

    def compute(self, args: Arguments) -> Any:
        shape = self.operator.output_shape(args) if args.get("antialias") else None
        if shape is None or len(shape) != 4 or shape[3] != 1 or shape[2] == 1:
            return super().compute(args)
        # torch's CPU kernel is wrong where the output is one pixel wide, and right where it is one pixel high.
        swapped = {name: args[name][::-1] for name in ("size", "scale_factor") if isinstance(args[name], tuple)}
        return super().compute({**args, **swapped, "input": args["input"].mT.contiguous()}).mT.contiguous()

    def _mode(self, args: Arguments) -> str:
        return self.operator.as_interpolate(args)["mode"]

    def moves_data(self, args: Arguments) -> bool:
        return self._mode(args).startswith("nearest")

    def widens(self, operands: Operands) -> bool:
        weighted_bytes = operands.input.dtype == torch.uint8 and self._mode(operands.args) in WEIGHTED_MODES
        return weighted_bytes and operands.input.dim() == 4

    def surely_reached(self, run: Evaluation, marks: Tensor) -> Tensor | bool:
        return self._mode(run.args) == "area" or run.changed(input=marks.double())[OUTPUT].abs() > SURE_WEIGHT

    def may_reach(self, run: Evaluation, marks: Tensor, spoilt: Tensor) -> Tensor | bool:
        return self._mode(run.args) != "area" and in_tiles(marks, spoilt, 2)

    def expect(self, operands: Operands) -> Bounds:
        if self._is_ambiguous(operands.args):  # whatever the data, so before any search for NaN
            operands = replace(operands, finite=True, spread=False)
        return super().expect(operands)

    def _factors(self, args: Arguments) -> tuple[float | None, ...]:
        """The scale factors that decide coordinates; None where the sizes do."""
        full = self.operator.as_interpolate(args)
        by_sizes = full["recompute_scale_factor"] or full["align_corners"] or full["mode"] == "area"
        return per_axis(None if by_sizes else full["scale_factor"], args["input"].dim() - 2)

    def _is_ambiguous(self, args: Arguments) -> bool:
        """torch's own kernels copy such an axis, or resample it, by mode and layout."""
        shortcuts = (1, 2) if self.moves_data(args) else (1,)
        return any(
            factor is not None and factor != whole and whole * size <= size * factor < whole * size + 1
            for size, factor in zip(args["input"].shape[2:], self._factors(args))
            for whole in shortcuts
        )

    def bounds(self, run: Evaluation) -> Bounds:
        args = self.operator.as_interpolate(run.args)
        if self._is_ambiguous(run.args):
            return undecided(run.results, "the scale_factor leaves a size unchanged or doubled without being 1 or 2")
        if args["mode"] == "area":
            return (
                adaptive_average(run, args["input"].dim() - 2) if run.dtype.is_floating_point else exactly(run.results)
            )
        axes, align = [], bool(args["align_corners"])
        for size, out, factor in zip(args["input"].shape[2:], run.results[OUTPUT].shape[2:], self._factors(run.args)):
            scale = (size - 1) / max(out - 1, 1) * (out > 1) if align else 1 / factor if factor else size / out
            axes.append(ResizedAxis(size, out, scale, args["mode"], align, args["antialias"]))
        if self.moves_data(run.args):
            return _nearest(run, axes)
        if run.dtype == torch.uint8:
            return {OUTPUT: _bytes(run, axes)}
        return {name: _weighted(run, axes, name) for name in run.results}


def _apply(matrices: Sequence[Tensor], values: Tensor, *, transposed: bool = False) -> Tensor:
    """Multiplies along each spatial axis. Each step moves its axis to the front, so the last one restores the order."""
    planes, shape = values.shape[:2], []
    for matrix in reversed(matrices):
        matrix = matrix.t() if transposed else matrix
        values = matrix @ values.reshape(-1, matrix.shape[1]).t()
        shape.append(matrix.shape[0])
    return values.view(-1, planes[0] * planes[1]).t().reshape(*planes, *reversed(shape))


def _matrix(axis: ResizedAxis, taps: Tensor, weights: Tensor) -> Tensor:
    """Taps beyond an edge read the edge."""
    taps = taps.clamp(0, axis.size - 1).long()
    if axis.size * axis.out <= DENSE_LIMIT:
        return torch.zeros(axis.out, axis.size, dtype=torch.float64).scatter_add_(1, taps, weights)
    places = torch.stack([torch.arange(axis.out)[:, None].expand_as(taps).flatten(), taps.flatten()])
    return torch.sparse_coo_tensor(places, weights.flatten(), (axis.out, axis.size), check_invariants=False)


def _weights(axis: ResizedAxis, precision: Precision) -> Weights:
    small = axis.size * axis.out <= DENSE_LIMIT
    return (_remembered_weights if small else _find_weights)(axis, precision.unit, precision.lenient_unit)


def _find_weights(axis: ResizedAxis, unit: float, lenient_unit: float) -> Weights:
    cubic = ANTIALIAS_CUBIC if axis.antialias else CUBIC
    kind = {"bicubic": cubic, "lanczos": LANCZOS}.get(axis.mode, LINEAR)
    stretch = max(axis.scale, 1) if axis.antialias else 1
    position = torch.arange(axis.out, dtype=torch.float64)[:, None]
    # With antialias torch takes pixel centres even where corners are aligned.
    centre = axis.scale * position if axis.align_corners and not axis.antialias else axis.scale * (position + 0.5) - 0.5
    doubt = 4 * unit * (centre.abs() + 1)
    reach = kind.support * stretch
    taps = (centre - reach - doubt).floor() + torch.arange(1, math.ceil(2 * (reach + doubt.max().item())) + 1)
    distance = (taps - centre).abs() / stretch
    weight, slack = kind.weight(distance), kind.uncertainty(distance, doubt / stretch, unit, lenient_unit)
    if axis.antialias:
        inside = (taps >= 0) & (taps < axis.size)
        total = (weight * inside).sum(1, keepdim=True)
        weight, slack = weight * inside / total, slack * inside / total.abs()
        slack = slack + weight.abs() * slack.sum(1, keepdim=True)
    read = taps.clamp(0, axis.size - 1).long()[slack > 0]
    signed, least, most = (_matrix(axis, taps, each) for each in (weight, weight.abs(), weight.abs() + slack))
    return Weights(signed, least, most, int((slack > 0).sum(1).max()), int(read.bincount(minlength=1).max()))


_remembered_weights = lru_cache(maxsize=1024)(_find_weights)


def _weighted(run: Evaluation, axes: list[ResizedAxis], name: str) -> Expected:
    def by_weights(got: Tensor, precision: Precision) -> Expected:
        source = run.args["input"] if name == OUTPUT else run.gradient
        matrices = [_weights(axis, precision).signed for axis in axes]
        return Expected(_apply(matrices, source, transposed=name != OUTPUT), error)

    error = partial(_weighted_error, run, axes, name)
    # torch picks the source pixel in float32 even for float64, so there a kernel may be more exact than the reference.
    return Expected(run.results[name], error, otherwise=by_weights if run.dtype == torch.float64 else None)


def _weighted_error(run: Evaluation, axes: list[ResizedAxis], name: str, precision: Precision) -> Tensor:
    weights, backward = [_weights(axis, precision) for axis in axes], name != OUTPUT
    source = run.gradient if backward else run.args["input"]
    sizes = source.abs()
    least = _apply([each.least for each in weights], sizes, transposed=backward)
    most = _apply([each.most for each in weights], sizes, transposed=backward)
    terms = math.prod(each.readers if backward else each.taps for each in weights)
    error = precision.sum_error(terms, most, run.results[name]).add_(most).sub_(least)
    return precision.unless_overflow(error, 4 * terms * sizes.max())


def _bytes(run: Evaluation, axes: list[ResizedAxis]) -> Expected:
    """uint8 kernels may round and clamp between the horizontal and the vertical pass."""
    exact = run.results[OUTPUT].clamp(0, 255)
    vertical, horizontal = (_weights(axis, precision_for(torch.float32)).signed for axis in axes)
    rows = run.args["input"].flatten(0, 1)
    rows = _apply([horizontal], rows).clamp_(0, 255)
    clamped = _apply([vertical], rows.transpose(1, 2)).transpose(1, 2).reshape(exact.shape).clamp(0, 255)
    return Expected(exact, lambda _: 1 + (exact - clamped).abs())


def _candidates(axis: ResizedAxis) -> tuple[Tensor, Tensor]:
    """The lower and the upper source pixel that each output may take. torch finds them in float32 for any dtype."""
    source = (torch.arange(axis.out, dtype=torch.float64) + 0.5 * (axis.mode == "nearest-exact")) * axis.scale
    exact = (axis.scale * 1024).is_integer() and max(axis.size, axis.out) < 8192
    slack = 0 if exact else 4 * FLOAT32_UNIT
    low, high = ((source * (1 + sign * slack)).floor().long().clamp(max=axis.size - 1) for sign in (-1, 1))
    return low, high


def _nearest(run: Evaluation, axes: list[ResizedAxis]) -> Bounds:
    def either_neighbour(got: Tensor, precision: Precision) -> Expected:
        nearest = run.results[OUTPUT]
        for pixels in itertools.product(*map(_candidates, axes)):
            picked = run.args["input"]
            for dimension, index in enumerate(pixels, 2):
                picked = picked.index_select(dimension, index)
            nearest = torch.where(same_values(picked, got), picked, nearest)
        return Expected(nearest)

    def gradient_error(precision: Precision) -> Tensor:
        sure, possible = [], []
        for axis in axes:
            low, high = _candidates(axis)
            pixels, same = torch.stack([low, high], 1), (low == high).double()
            sure.append(_matrix(axis, pixels, torch.stack([same, 0 * same], 1)))
            possible.append(_matrix(axis, pixels, torch.stack([torch.ones_like(same), 1 - same], 1)))
        sizes = run.gradient.abs()
        least, most = (_apply(matrices, sizes, transposed=True) for matrices in (sure, possible))
        counts = _apply(possible, torch.ones_like(sizes[:1, :1]), transposed=True)
        return precision.scatter_error(counts, most, run.results["input"]) + (most - least)

    bounds = {OUTPUT: Expected(run.results[OUTPUT], otherwise=either_neighbour)}
    if run.wrt:
        bounds["input"] = Expected(run.results["input"], gradient_error)
    return bounds
