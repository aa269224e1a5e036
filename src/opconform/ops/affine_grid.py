"""`affine_grid`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from opconform.cases.model import Arguments, Shape
from opconform.numerics.expected import Expected
from opconform.numerics.precision import Precision
from opconform.ops.base import OUTPUT, Evaluation, Expectations, Op, Operands, undecided
from opconform.ops.blocks import Block, cut


class AffineGrid(Op):
    uses_matmul = True

    def moves_data(self, args: Arguments) -> bool:
        return True  # so that `bounds` gets a non-finite theta, which is a weight and not an image

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        for index in cut(shape[:1], math.prod(shape)):
            size = (index[0].stop - index[0].start, *operands.args["size"][1:])
            yield Block({"theta": index}, index, partial(dict, size=size))

    def bounds(self, run: Evaluation) -> Expectations:
        theta, grid = run.args["theta"], run.results[OUTPUT]
        rows = theta.abs().sum(2).view(len(theta), *[1] * (grid.dim() - 2), -1)
        if not math.isfinite(rows.sum().item()):
            return undecided(run, "theta is not finite")

        def output_error(p: Precision) -> Tensor:
            return p.unless_overflow(rows * (8 * p.unit + p.product_error + 4 * p.lenient_unit) + 4 * p.tiny, rows)

        def theta_error(p: Precision) -> Tensor:
            assert run.gradient is not None
            sizes = run.gradient.abs().flatten(1, -2)
            return p.sum_error(sizes.shape[1], sizes.sum(1)[..., None], run.results["theta"])

        errors = {OUTPUT: output_error, "theta": theta_error}
        return {name: Expected(exact, errors[name]) for name, exact in run.results.items()}
