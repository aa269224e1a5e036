"""Max pooling. Values are exact; where a window's maximum is tied, any of the tied elements may be chosen."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import GRADIENT, INDICES, OUTPUT, second_name
from opconform.lazy import lazy
from opconform.numerics.bounds import exactly, moved
from opconform.numerics.compare import same_values
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.blocks import BLOCK
from opconform.operators.pool.spec import Pool, WindowPool
from opconform.operators.reference import Reference


class MaxPoolReference(Reference):
    operator: Pool

    def moves_data(self, args: Arguments) -> bool:
        return True

    def expect(self, operands: Operands) -> Bounds:
        if isinstance(self.operator, WindowPool) and self.operator.has_empty_window(operands.args):
            return self.expect_without_backward(operands, "a window holds nothing but padding")
        return super().expect(operands)

    def bounds(self, run: Evaluation) -> Bounds:
        bounds, ties = moved(run), _Ties(self.operator, run)
        if INDICES in bounds:
            bounds[INDICES] = replace(bounds[INDICES], otherwise=ties.indices)
        if run.wrt:
            bounds["input"] = replace(bounds["input"], otherwise=ties.gradient)
        return bounds

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """The derivative by the incoming gradient picks the direction where the maximum lies."""
        bounds, name = exactly(exact), second_name(GRADIENT)
        bounds[name].otherwise = partial(_Ties(self.operator, run).picked, directions["input"])
        return bounds


class _Ties:
    """Works on planes flattened to [plane, element]."""

    def __init__(self, operator: Pool, run: Evaluation) -> None:
        self.operator, self.run = operator, run
        self.sizes = run.args["input"].shape[-operator.rank :]
        self.pooled = run.results[OUTPUT].shape[-operator.rank :]

    def _planes(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, math.prod(tensor.shape[-self.operator.rank :]))

    @lazy
    def _taps(self) -> list[Tensor]:
        """For each axis, the positions in each window as [window, tap]. -1 lies outside the input."""
        tables = []
        for axis, (size, count) in enumerate(zip(self.sizes, self.pooled)):
            window = torch.arange(count)[:, None]
            if isinstance(self.operator, WindowPool):
                kernel, stride, padding, dilation = self.operator.windows(self.run.args)[axis]
                taps, end = window * stride - padding + torch.arange(kernel) * dilation, torch.tensor(size)
            else:
                taps = window * size // count + torch.arange(math.ceil(size / count) + 1)
                end = ((window + 1) * size + count - 1) // count
            tables.append(torch.where((taps >= 0) & (taps < end), taps, -1))
        return tables

    def _candidates(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """For some windows at a time: their elements as [window, tap], and which of those hold the maximum."""
        planes, maxima = self._planes(self.run.args["input"]), self._planes(self.run.results[OUTPUT])
        step = max(BLOCK // (len(planes) * math.prod(table.shape[1] for table in self._taps)), 1)
        for start in range(0, maxima.shape[1], step):
            windows = slice(start, min(start + step, maxima.shape[1]))
            number = torch.arange(windows.start, windows.stop)
            elements = torch.zeros(len(number), 1, dtype=torch.int64)
            for axis, (size, table) in enumerate(zip(self.sizes, self._taps)):
                taps = table[number // math.prod(self.pooled[axis + 1 :]) % self.pooled[axis]][:, None, :]
                outer = elements[:, :, None]
                elements = torch.where((outer < 0) | (taps < 0), -1, outer * size + taps).flatten(1)
            tied = same_values(planes[:, elements], maxima[:, windows, None]) & (elements >= 0)
            yield windows, elements.clamp(min=0), tied

    def indices(self, got: Tensor, precision: Precision) -> Expected:
        """An index must lie in its window and hold the maximum."""
        chosen = self._planes(got)
        right = [(tied & (elements == chosen[:, at, None])).any(-1) for at, elements, tied in self._candidates()]
        return Expected(torch.where(torch.cat(right, 1).view(got.shape), got, self.run.results[INDICES]))

    def picked(self, direction: Tensor, got: Tensor, precision: Precision) -> Expected:
        """Each window takes the direction at one of its tied elements, or an average of those."""
        planes, lows, highs, counts = self._planes(direction), [], [], []
        for _, elements, tied in self._candidates():
            lows.append(planes[:, elements].where(tied, math.inf).amin(-1))
            highs.append(planes[:, elements].where(tied, -math.inf).amax(-1))
            counts.append(tied.sum(-1).double())
        low, high, count = (torch.cat(each, 1).view(got.shape) for each in (lows, highs, counts))
        nearest = got.double().nan_to_num(0).clamp(low, high)
        error = precision.scatter_error(count, torch.maximum(low.abs(), high.abs()), nearest)
        return Expected(nearest, lambda _: error)

    def gradient(self, got: Tensor, precision: Precision) -> Expected:
        """Each tied element takes between none and all of its window's gradient, and each plane's sum is kept."""
        incoming, exact, values = map(self._planes, (self.run.gradient, self.run.results["input"], got.double()))
        low, high, magnitude, counts = (torch.zeros_like(exact) for _ in range(4))
        for windows, elements, tied in self._candidates():
            share, shared = incoming[:, windows, None] * tied, tied.sum(-1, keepdim=True) > 1
            least, most = (torch.where(shared, end, share) for end in (share.clamp(max=0), share.clamp(min=0)))
            for total, part in ((low, least), (high, most), (magnitude, share.abs()), (counts, tied * (1.0 + shared))):
                total.index_add_(1, elements.flatten(), part.flatten(1).double())
        nearest = values.nan_to_num(0).clamp(low, high)
        error = precision.scatter_error(counts, magnitude, nearest)
        slack = (error + precision.half_unit * nearest.abs() + precision.half_tiny).sum(1, keepdim=True)
        conserved = (nearest - exact).sum(1, keepdim=True).abs() <= slack
        return Expected(torch.where(conserved, nearest, exact).view(got.shape), lambda _: error.view(got.shape))
