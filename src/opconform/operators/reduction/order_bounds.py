"""Extremes and sorts. Values are exact. Equal values may come in any order, unless the sort is stable."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import INDICES, OUTPUT
from opconform.numerics.bounds import exactly
from opconform.numerics.compare import same_values
from opconform.numerics.evaluation import Evaluation, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.reduction.along import Along
from opconform.operators.reduction.slices import AlongReference, Slices, finite, storage, unbounded


class Exactly(Slices):
    def bounds(self) -> Bounds:
        return exactly(self.run.results)


class Extreme(Slices):
    """The elements that hold the extreme share its gradient evenly."""

    def gradient(self, p: Precision) -> Tensor:
        """Autograd rounds the count of those elements to the gradient's dtype before it divides by it."""
        (tiny, top), is_norm = storage(p), "ord" in self.run.args
        holds = (self.x.abs() if is_norm else self.x) == self.y
        count, size = self.total(holds), finite(self.dx).abs()
        error = torch.where(count > top, size, (2 * p.half_unit + 4 * p.unit) * size + tiny)
        return unbounded(error.where(holds & (count > 1), 0), self.y.isnan() | ~self.g.isfinite())

    def bounds(self) -> Bounds:
        return super().bounds() | {OUTPUT: Expected(self.run.results[OUTPUT])}


class Ranking(Slices):
    """Of sort, argsort and topk. It works on tensors whose last dimension is the sorted one."""

    def __init__(self, operator: Along, run: Evaluation) -> None:
        super().__init__(operator, run)
        #: The result that holds the indices.
        self.name = INDICES if INDICES in run.results else OUTPUT
        self.rows, self.indices = self._rows(self.x), self._rows(run.results[self.name])
        self.is_sorted = run.args.get("sorted", True)
        self._last: tuple[Tensor, Tensor] | None = None

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.dims[0], -1) if self.dims else tensor[None]

    def _expect(self, rows: Tensor) -> Expected:
        return Expected(rows.movedim(-1, self.dims[0]) if self.dims else rows[0])

    def _match(self, values: Tensor) -> Tensor:
        """Which of them are right in their places. Where any order is right, a row is right or wrong as a whole."""
        right = self.rows.gather(-1, self.indices)
        if self.is_sorted:
            return same_values(values, right)
        return same_values(values.sort().values, right.sort().values).all(-1, keepdim=True)

    def _chosen(self, results: Tensors) -> Tensor:
        """The kernel's indices where they are right, and the reference's elsewhere."""
        got = results.get(self.name)
        if got is None or torch.equal(self._rows(got), self.indices):
            return self.indices
        if self._last is None or self._last[0] is not got:
            inside = self._rows(got).clamp(0, self.count - 1)
            uses = torch.zeros_like(self.rows, dtype=torch.int64).scatter_add_(-1, inside, torch.ones_like(inside))
            right = (inside == self._rows(got)) & (uses.gather(-1, inside) == 1)
            right = right & self._match(self.rows.gather(-1, inside))
            self._last = got, inside.where(right if self.is_sorted else right.all(-1, keepdim=True), self.indices)
        return self._last[1]

    def _values(self, results: Tensors) -> Expected:
        """Where the indices are wrong, they alone are blamed if the values are right in some order."""
        values = self.rows.gather(-1, chosen := self._chosen(results))
        got = self._rows(results[OUTPUT]).to(values.dtype)
        lost = (self._rows(results[INDICES]) != chosen).any(-1, keepdim=True) if INDICES in results else True
        return self._expect(got.where(self._match(got) & lost, values))

    def _gradient(self, results: Tensors) -> Expected:
        incoming = self._rows(self.run.gradient)
        return self._expect(torch.zeros_like(self.rows).scatter_(-1, self._chosen(results), incoming))

    def bounds(self) -> Bounds:
        if self.run.args.get("stable"):
            return exactly(self.run.results)
        given: dict[str, Callable[[Tensors], Expected]] = {"input": self._gradient}
        given |= {self.name: lambda results: self._expect(self._chosen(results))}
        given |= {} if self.is_sorted else {OUTPUT: self._values}
        return {name: Expected(each, given=given.get(name)) for name, each in self.run.results.items()}


class OrderReference(AlongReference):
    def moves_data(self, args: Arguments) -> bool:
        return True
