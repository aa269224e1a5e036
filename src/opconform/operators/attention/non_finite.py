"""Where NaN and infinity among the inputs must show, and where they may. Minus infinity in a mask is ordinary."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from opconform.cases.names import OUTPUT
from opconform.numerics.expected import Expected
from opconform.numerics.precision import Precision
from opconform.operators.attention.spec import KEY, MASK, QUERY, VALUE
from opconform.operators.attention.tiles import ScoreTile, Tiling

#: No kernel may skip a key with this probability.
_NOTABLE = 2.0**-14


def flaws(name: str, tensor: Tensor) -> Tensor:
    return ~(tensor < math.inf) if name == MASK else ~tensor.isfinite()


class Taint:
    """`tiling` has zeros in the place of the flaws of the tensors in `flawed`.

    It must skip no keys, since a kernel may multiply those that a row does not see by zero.
    """

    def __init__(self, tiling: Tiling, flawed: dict[str, Tensor], names: tuple[str, ...]) -> None:
        self._flaws = {name: flaws(name, each).reshape(tiling.shape_of(name)) for name, each in flawed.items()}
        self._nans = {name: each.isnan().reshape(tiling.shape_of(name)) for name, each in flawed.items()}
        #: Counts for each element: it must not be finite; it need not be; nothing is known of it.
        self._must, self._may, self._free = (
            {name: torch.zeros(tiling.shape_of(name), dtype=torch.float64) for name in names} for _ in range(3)
        )
        for tile in tiling:
            self._forward(tile)
            self._backward(tile, [name for name in names if name != OUTPUT])

    def _in_scores(self, tile: ScoreTile, marks: dict[str, Tensor]) -> Tensor:
        found = torch.zeros_like(tile.scores, dtype=torch.bool)
        for name in marks.keys() & {QUERY, KEY, MASK}:
            part = tile.part(name, marks[name])
            part = part if name == MASK else part.any(-1, keepdim=True)
            found |= part.mT if name == KEY else part
        return found

    def _forward(self, tile: ScoreTile) -> None:
        visible, flawed = tile.scores > -math.inf, self._in_scores(tile, self._flaws)
        must = (self._in_scores(tile, self._nans) & visible).any(-1, keepdim=True)
        may = flawed.any(-1, keepdim=True)
        free = (flawed & visible).any(-1, keepdim=True) & ~must
        if VALUE in self._flaws:
            values = tile.part(VALUE, self._flaws[VALUE])
            reached = (tile.probabilities > _NOTABLE).double() @ values.double()
            must, may = must | ((reached > 0) & ~free), may | values.any(-2, keepdim=True)
        for total, marks in ((self._must, must), (self._may, may | must), (self._free, free)):
            tile.add(OUTPUT, total[OUTPUT], marks.expand_as(tile.output).double())

    def _backward(self, tile: ScoreTile, names: list[str]) -> None:
        """A head with a flaw may have any gradients, but a flawed incoming gradient must reach that of the values."""
        if not names:
            return
        heads = sum(tile.part(name, marks).sum((-2, -1), keepdim=True) for name, marks in self._flaws.items())
        for name in names:
            tile.add(name, self._free[name], torch.zeros_like(tile.term(name)).add_(heads))
        if VALUE in names and self._flaws.keys() == {OUTPUT}:
            reached = (tile.probabilities > _NOTABLE).double().mT @ tile.part(OUTPUT, self._flaws[OUTPUT]).double()
            for total in (self._must, self._may):
                tile.add(VALUE, total[VALUE], reached)

    def expected(self, name: str, clean: Expected) -> Expected:
        must, may, free = (each[name].view(clean.exact.shape) > 0 for each in (self._must, self._may, self._free))
        exact = clean.exact.masked_fill(must, math.nan)

        def error(precision: Precision) -> Tensor:
            assert clean.error is not None
            return torch.where(free & ~must, math.inf, clean.error(precision))

        def nearest(got: Tensor, precision: Precision) -> Expected:
            return Expected(torch.where(may & ~got.isfinite(), got.double(), exact), error)

        return Expected(exact, error, otherwise=nearest)
