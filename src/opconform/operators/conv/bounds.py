"""Convolutions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Arguments, Shape
from opconform.cases.names import OUTPUT
from opconform.declaration.readers import per_axis
from opconform.lazy import lazy
from opconform.numerics.bounds import exactly, summed
from opconform.numerics.evaluation import Evaluation, Operands
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.blocks import BLOCK, Block, cut
from opconform.operators.conv.spec import OPERATORS, Conv
from opconform.operators.reach import in_tiles
from opconform.operators.reference import Reference

#: An FFT spreads the rounding of its largest values over every output: this many units of max|x| * sum|w|.
TRANSFORM_UNITS = 16
#: What Winograd tiles of up to 4 outputs multiply that by, by the number of axes with 3 or 5 taps.
WINOGRAD_GROWTH = (1, 2, 8, 32)
#: Whole numbers sum exactly, so only a transform can err, and by less than this.
WHOLE_NUMBER_ERROR = 0.25
BFLOAT16_FLUSH = 2.0**-126


class ConvReference(Reference):
    operator: Conv
    uses_matmul = True
    offsets = MappingProxyType({"bias": None})

    def bounds(self, run: Evaluation) -> Bounds:
        if not run.dtype.is_floating_point:
            return exactly(run.results)
        return {name: _Sum(self.operator, run, name).expected() for name in run.results}

    @property
    def takes_activation(self) -> bool:  # type: ignore[override]
        return self.operator.takes_keywords

    def harms_torch(self, args: Arguments) -> bool:
        """oneDNN's channels-last kernels for 1x1 filters write out of bounds with some strides."""
        return args["stride"] != 1 and max(args["weight"].shape[2:]) == 1

    def may_reach(self, run: Evaluation, marks: Tensor, spoilt: Tensor) -> Tensor | bool:
        rank = self.operator.rank(run.args)
        window = run.args["weight"].shape[-1] * per_axis(run.args["dilation"], rank)[-1]
        return in_tiles(marks, spoilt, self.operator.batch_axes(run.args), window)

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        args, source = operands.args, operands.input
        batch = source.shape[: self.operator.batch_axes(args)]
        elements = source.numel() + math.prod(shape)
        if not operands.wrt and self.operator.cuts_rows(args):
            for index in cut((*batch, shape[2]), elements, 2 * BLOCK):
                yield self._rows(args, *index)
            return
        for index in cut(batch, elements, 2 * BLOCK):
            yield Block({"input": index}, {OUTPUT: index}, judged=(OUTPUT, "input"))
        if set(operands.wrt) - {"input"}:
            yield Block(judged=("weight", "bias"))

    def _rows(self, args: Arguments, batch: slice, rows: slice) -> Block:
        """Some rows of the output, from the input rows that they see. The block pads those itself."""
        rank = self.operator.rank(args)
        stride, padding, dilation = (per_axis(args[name], rank) for name in ("stride", "padding", "dilation"))
        start = rows.start * stride[0] - padding[0]
        stop = (rows.stop - 1) * stride[0] - padding[0] + dilation[0] * (args["weight"].shape[2] - 1) + 1
        size = args["input"].shape[2]
        first, last = min(max(start, 0), size), min(max(stop, 0), size)
        before = min(max(first - start, 0), stop - start)
        after = stop - start - before - (last - first)

        def adjust(piece: Arguments) -> Arguments:
            padded = F.pad(piece["input"], (0, 0) * (rank - 1) + (before, after))
            return {**piece, "input": padded, "padding": (0, *padding[1:])}

        return Block({"input": (batch, slice(None), slice(first, last))}, {OUTPUT: (batch, slice(None), rows)}, adjust)


class _Sum:
    """One result of a convolution. All but the bias's gradient slide a filter over a signal."""

    def __init__(self, operator: Conv, run: Evaluation, name: str) -> None:
        self.operator, self.run, self.name = operator, run, name
        self.exact = run.results[name]
        self.rank = operator.rank(run.args)
        bias = run.args["bias"] if name == OUTPUT else None
        self.bias = None if bias is None else self._along_channels(bias)

    def expected(self) -> Expected:
        if self.name == "bias":
            return summed(self.run, "bias", self._positions(self.run.results[OUTPUT]))
        return Expected(self.exact, self._error, quick=self._quick, typical=self._typical)

    def _along_channels(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * self.rank)

    def _positions(self, tensor: Tensor) -> int:
        return tensor.numel() // tensor.shape[-self.rank - 1]

    @lazy
    def _factors(self) -> tuple[Tensor, Tensor]:
        """The signal and the filter."""
        args = self.run.args
        if self.name == OUTPUT:
            return args["input"], args["weight"]
        gradient = self.run.gradient
        if self.name == "input":
            return gradient, args["weight"]
        return (gradient, args["input"]) if self.operator.transposed else (args["input"], gradient)

    @lazy
    def _terms(self) -> int:
        filters = self._factors[1]
        if self.name == "weight":
            return self._positions(filters)
        return filters.numel() // self.exact.shape[-self.rank - 1] + (self.name == OUTPUT)

    @lazy
    def _ceiling(self) -> Tensor:
        """max|signal| * sum|filter| for each channel of the result: no sum of products can be larger."""
        signal, filters = self._factors
        sizes = filters.abs()
        if self.name == "weight":
            totals = sizes.movedim(-self.rank - 1, 0).flatten(1).sum(1).view(-1, *[1] * (self.rank + 1))
        elif (self.name == OUTPUT) != self.operator.transposed:
            totals = sizes.sum(tuple(range(1, sizes.dim()))).view(-1, *[1] * self.rank)
        else:
            grouped = sizes.view(self.run.args["groups"], -1, sizes.shape[1], math.prod(sizes.shape[2:]))
            totals = self._along_channels(grouped.sum((1, 3)))
        return totals.mul_(signal.abs().max())

    @lazy
    def _winograd_axes(self) -> int:
        args = self.run.args
        steps = (per_axis(args[name], self.rank) for name in ("stride", "dilation"))
        return sum(taps in (3, 5) and s == d == 1 for taps, s, d in zip(args["weight"].shape[2:], *steps))

    def _transform_error(self, precision: Precision) -> Tensor:
        return self._ceiling * (precision.unit * TRANSFORM_UNITS * WINOGRAD_GROWTH[self._winograd_axes])

    def _quick(self, precision: Precision) -> Tensor:
        error = self._transform_error(precision)
        return error if self.bias is None else error.add_(self.bias.abs(), alpha=4 * precision.unit)

    def _typical(self, precision: Precision) -> Tensor:
        typical = precision.typical_error(self._terms, self.run.magnitudes[self.name], self.exact)
        return typical + self._transform_error(precision) / 4

    def _error(self, precision: Precision) -> Tensor:
        magnitude = self.run.magnitudes[self.name]
        error = precision.sum_error(self._terms, magnitude, self.exact)
        mixed = self._ceiling / 4
        if precision.product_error and self.run.spread:  # independent roundings mostly cancel
            largest_term = math.prod(factor.abs().max().item() for factor in self._factors)
            unbiased = self.exact if self.bias is None else self.exact - self.bias
            likely = unbiased.abs() + 3 * (magnitude * largest_term).sqrt()
            error -= precision.product_error * (magnitude - likely).clamp(min=0)
            mixed = mixed.minimum(2.5 * (self._ceiling * largest_term).sqrt())
        if self._winograd_axes:  # a tile mixes its neighbours into each product
            error += mixed * (precision.product_error * WINOGRAD_GROWTH[self._winograd_axes])
        if self._sums_exactly(precision):
            limit = 1 / (precision.lenient_unit or 4 * precision.unit)
            error = torch.where(magnitude <= limit, error.clamp(max=WHOLE_NUMBER_ERROR), error)
        error += self._transform_error(precision)
        if precision.dtype == torch.bfloat16:  # its matrix units flush subnormals
            error += self._terms * (1 + max(factor.abs().max().item() for factor in self._factors)) * BFLOAT16_FLUSH
        if precision.half_unit and self.bias is not None:  # the bias may be added after rounding
            unbiased = (self.exact - self.bias).abs() + error
            error += precision.half_unit * unbiased + precision.half_tiny / 2
            error.masked_fill_(unbiased > torch.finfo(precision.dtype).max, math.inf)
        return precision.unless_overflow(error, self._ceiling * 1024)

    def _sums_exactly(self, precision: Precision) -> bool:
        """Small whole numbers lose nothing in any order of addition, nor to TF32, unless tiles make fractions."""
        if self._winograd_axes and (precision.product_error or precision.lenient_unit):
            return False
        operands = self._factors if self.bias is None else (*self._factors, self.bias)
        return all(map(partial(_is_whole, limit=1024), operands))


def _is_whole(tensor: Tensor, limit: int) -> bool:
    return torch.equal(tensor, tensor.round().clamp_(-limit, limit))


REFERENCES = [ConvReference(operator) for operator in OPERATORS]
