"""How far a correct attention kernel may stray, in its output and its gradients.

It works in float32 or better, in any order. For half inputs it may round the probabilities and the scores' gradient to
that half before it multiplies by them, and its backward pass may start from the rounded output.

Those roundings to half can add up to much more than one key contributes. So where the values and the incoming gradient
are independent and centred on zero, which gives each rounding a random sign, they are added in squares.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from opconform.cases.names import OUTPUT
from opconform.lazy import lazy
from opconform.numerics.evaluation import Tensors
from opconform.numerics.precision import Precision, rounding_of
from opconform.operators.attention.spec import KEY, MASK, QUERY, VALUE
from opconform.operators.attention.tiles import ScoreTile, Tiling

#: Roundings of random sign pass this many times the root of their squared limits less than once in 10^8 sums.
DEVIATIONS = 6
#: Roundings of a score's size: adding the mask, changing to base 2, and subtracting the maximum or the log of the sum.
SCORE_ROUNDINGS = 4
#: The scale's own rounding and the products with it, or with its root on both sides.
SCALE_ROUNDINGS = 4
#: Units for an exponential of 3 ulps, and the division by the sum.
EXP_ROUNDINGS = 8


class Parts(NamedTuple):
    """Of the bound of a sum of products. Each part adds up over tiles."""

    #: The sum over absolute values.
    magnitude: Tensor
    #: What the factors' errors in the working precision come to.
    inherited: Tensor
    #: What the roundings to half come to at worst, and the sum of their squares.
    rounded: Tensor | None = None
    squares: Tensor | None = None


class Factor(NamedTuple):
    """The probabilities or the scores' gradient: its size, and the other `Parts` for each of its elements."""

    size: Tensor
    inherited: Tensor
    rounded: Tensor | None = None
    squares: Tensor | None = None

    def times(self, other: Tensor, *, transposed: bool = False) -> Parts:
        sizes = other.abs()
        others = (sizes, sizes, sizes, sizes if self.squares is None else other.square())
        return Parts._make(
            None if each is None else (each.mT if transposed else each) @ by for each, by in zip(self, others)
        )


class TileErrors:
    def __init__(self, tile: ScoreTile, precision: Precision, *, scattered: bool) -> None:
        self.tile, self.precision, self.scattered = tile, precision, scattered
        self.unit = precision.unit + precision.lenient_unit
        self.half_unit, self.half_tiny = rounding_of(precision.half) if precision.half else (0.0, 0.0)

    def _rounding(self, size: Tensor, tiny: float) -> Tensor:
        """To half. It never loses more than the whole value."""
        return (size * self.half_unit).add_(tiny / 2).minimum(size)

    def _factor(self, size: Tensor, inherited: Tensor, rounded: Tensor | None) -> Factor:
        return Factor(size, inherited, rounded, rounded.square() if rounded is not None and self.scattered else None)

    @lazy
    def _score_error(self) -> Tensor:
        """With the exponential's own error, as the change of its argument that would cause it."""
        tile, precision, scale = self.tile, self.precision, abs(self.tile.scale)
        magnitude = (tile.query.abs() @ tile.key.abs().mT).expand_as(tile.products)
        error = precision.sum_error(tile.key.shape[-1], magnitude, tile.products)
        error.add_(magnitude, alpha=SCALE_ROUNDINGS * self.unit).mul_(scale)
        error.add_(tile.scores.abs().nan_to_num_(math.inf, 0), alpha=SCORE_ROUNDINGS * self.unit)
        error += self.unit * (SCORE_ROUNDINGS * (tile.top.abs() + math.log(tile.keys.stop)) + EXP_ROUNDINGS)
        return error

    @lazy
    def _overflows(self) -> Tensor:
        """The rows in which a product, scaled or not, may pass the largest number."""
        tile = self.tile
        largest = (tile.query.abs() * tile.key.abs().amax(-2, keepdim=True)).sum(-1, keepdim=True)
        return largest * max(2 * abs(tile.scale), 1) > self.precision.largest

    @lazy
    def probabilities(self) -> Factor:
        """Their error is infinite in a row whose scores are so large that rounding may reorder them."""
        tile, error, exact = self.tile, self._score_error, self.tile.probabilities
        # exp(s + e) - exp(s) is at most exp(s + e) * min(e, 1). The largest probability is 1 over the row's sum.
        own = (tile.scores - tile.top).add_(error).exp_().mul_(error.clamp(max=1)).mul_(exact.amax(-1, keepdim=True))
        one = torch.ones((), dtype=torch.float64)
        of_sum = own.sum(-1, keepdim=True) + self.precision.sum_error(tile.keys.stop, one, one)
        inherited = own.addcmul_(exact, of_sum.clamp_(max=1)).div_(1 - of_sum)
        inherited.nan_to_num_(0, math.inf).add_(self.precision.smallest_normal)  # an exponential may flush to zero
        rounded = self._rounding(exact + inherited.clamp(max=1), self.half_tiny) if self.half_unit else None
        return self._factor(exact, inherited, rounded)

    @lazy
    def output(self) -> Parts:
        tile, factor = self.tile, self.probabilities
        parts = factor._replace(inherited=factor.inherited.clamp(max=1)).times(tile.value)
        undivided = parts.magnitude * tile.keys.stop
        parts.inherited.masked_fill_(self._overflows | (undivided > self.precision.largest), math.inf)
        if factor.rounded is None or parts.rounded is None:
            return parts
        # The divisor may be the sum of the rounded weights. That error has one sign for all keys.
        parts.inherited.addcmul_(factor.rounded.sum(-1, keepdim=True), tile.output.abs())
        return parts

    @lazy
    def _row_mean(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The last three `Parts` of the incoming gradient times the rounded output."""
        tile, output, precision = self.tile, self.output, self.precision
        sizes, width = tile.gradient.abs(), tile.value.shape[-1]
        error = precision.sum_error(tile.keys.stop, output.magnitude, tile.output) + output.inherited
        error += precision.sum_error(width, output.magnitude, output.magnitude)
        inherited = (sizes * error).sum(-1, keepdim=True)
        if output.rounded is None:
            return inherited, None, None
        last = self._rounding(tile.output.abs() + output.rounded, self.half_tiny)
        rounded = (sizes * (output.rounded + last)).sum(-1, keepdim=True)
        if output.squares is None:
            return inherited, rounded, None
        return inherited, rounded, (sizes.square() * (output.squares + last.square())).sum(-1, keepdim=True)

    @lazy
    def score_gradient(self) -> Factor:
        """Without what the rounded output adds, which a whole row shares."""
        tile, precision, factor = self.tile, self.precision, self.probabilities
        slope, size = tile.probability_gradient, tile.score_gradient.abs()
        magnitude, distance = tile.gradient.abs() @ tile.value.abs().mT, (slope - tile.row_mean).abs_()
        error = precision.sum_error(tile.value.shape[-1], magnitude, slope).add_(magnitude, alpha=3 * self.unit)
        error += self._row_mean[0] + 3 * self.unit * tile.row_mean.abs()
        inherited = (factor.size + factor.inherited).mul_(error).addcmul_(factor.inherited, distance)
        inherited += precision.smallest_normal
        if factor.rounded is None or precision.half is None or (of_mean := self._row_mean[1]) is None:
            return Factor(size, inherited)
        # It may be scaled before it is rounded, or after.
        scale = abs(tile.scale) or 1
        carried = distance.add_(error).add_(of_mean).mul_(factor.rounded)
        reach = (size + inherited).add_(carried).addcmul_(factor.size, of_mean)
        rounded = self._rounding(reach, self.half_tiny / min(scale, 1)).add_(carried)
        rounded.masked_fill_(reach > torch.finfo(precision.half).max / max(scale, 1), math.inf)
        return self._factor(size, inherited, rounded)

    @lazy
    def _whole_score_gradient(self) -> Factor:
        factor, exact, (_, rounded, squares) = self.score_gradient, self.tile.probabilities, self._row_mean
        if factor.rounded is not None and rounded is not None:
            factor = factor._replace(rounded=factor.rounded.addcmul(exact, rounded))
        if factor.squares is not None and squares is not None:
            factor = factor._replace(squares=factor.squares.addcmul(exact.square(), squares))
        return factor

    def _query(self) -> Parts:
        tile, (_, rounded, squares) = self.tile, self._row_mean
        parts = self.score_gradient.times(tile.key * tile.scale)
        if parts.rounded is not None and rounded is not None:
            mean_key = (tile.probabilities @ tile.key).mul_(tile.scale).abs_()
            parts.rounded.addcmul_(mean_key, rounded)
            if parts.squares is not None and squares is not None:
                parts.squares.addcmul_(mean_key.square_(), squares)
        return parts

    def _value(self) -> Parts:
        factor = self.probabilities
        if factor.rounded is not None:  # as in the output, the divisor may be the sum of the rounded weights
            rounded = factor.rounded.addcmul(factor.size, factor.rounded.sum(-1, keepdim=True))
            factor = self._factor(factor.size, factor.inherited, rounded)
        return factor.times(self.tile.gradient, transposed=True)

    def parts(self, name: str) -> Parts:
        if name == QUERY:
            return self._query()
        if name == KEY:
            return self._whole_score_gradient.times(self.tile.query * self.tile.scale, transposed=True)
        if name == VALUE:
            return self._value()
        if name == MASK:  # it may be summed along a row, whose errors are not independent
            return Parts(*self._whole_score_gradient[:3])
        return self.output


def errors(tiling: Tiling, exact: Tensors, precision: Precision, *, scattered: bool) -> Tensors:
    """The bound of each of `exact`, which are in the tiling's shapes."""
    totals: dict[str, dict[int, Tensor]] = {name: {} for name in exact}
    for tile in tiling:
        steps = TileErrors(tile, precision, scattered=scattered)
        for name, total in totals.items():
            for place, part in enumerate(steps.parts(name)):
                if part is not None:
                    if place not in total:
                        total[place] = torch.zeros_like(exact[name])
                    tile.add(name, total[place], part)
    return {name: _bound(tiling, name, Parts(*totals[name].values()), exact[name], precision) for name in exact}


def _bound(tiling: Tiling, name: str, parts: Parts, exact: Tensor, precision: Precision) -> Tensor:
    sharing, queries = tiling.sharing(name), tiling.shape[-2]
    if name == MASK:
        terms = math.prod(tiling.shape[:-1]) * tiling.keys // exact.numel()
    else:
        terms = sharing * (tiling.keys if name in (OUTPUT, QUERY) else queries)
    error = precision.sum_error(terms + SCALE_ROUNDINGS, parts.magnitude, exact) + parts.inherited
    if parts.rounded is not None and precision.half is not None:
        rounded = parts.rounded if parts.squares is None else parts.rounded.minimum(DEVIATIONS * parts.squares.sqrt())
        error += rounded
        if sharing > 1:  # each head's gradient may be rounded before they are summed, which loses no more again
            error += rounded + sharing * rounding_of(precision.half)[1] / 2
            error.masked_fill_(parts.magnitude > torch.finfo(precision.half).max, math.inf)
    unscaled = parts.magnitude / min(abs(tiling.scale) or 1, 1) if name in (QUERY, KEY) else parts.magnitude
    return precision.unless_overflow(error, unscaled).nan_to_num_(math.inf, math.inf)
