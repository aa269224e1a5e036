"""The references of the vision operators. Resizing, `grid_sample` and patches have modules of their own."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.numerics.bounds import moved, undecided
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.kinds import Exact
from opconform.numerics.precision import Precision
from opconform.operators.bounded import Bounded
from opconform.operators.reference import Reference
from opconform.operators.vision.grid_sample_bounds import GridSampleReference
from opconform.operators.vision.patches_bounds import PatchesReference
from opconform.operators.vision.patches_spec import FOLD, UNFOLD
from opconform.operators.vision.resize_bounds import ResizeReference
from opconform.operators.vision.resize_spec import RESIZES
from opconform.operators.vision.spec import AFFINE_GRID, CHANNEL_SHUFFLE, GRID_SAMPLE, SHUFFLES


class AffineGridReference(Reference):
    uses_matmul = True

    def moves_data(self, args: Arguments) -> bool:
        return True  # so that `bounds` gets a non-finite theta, which is a weight and not an image

    def bounds(self, run: Evaluation) -> Bounds:
        theta, grid = run.args["theta"], run.results[OUTPUT]
        rows = theta.abs().sum(2).view(len(theta), *[1] * (grid.dim() - 2), -1)
        if not math.isfinite(rows.sum().item()):
            return undecided(run.results, "theta is not finite")

        def output_error(p: Precision) -> Tensor:
            return p.unless_overflow(rows * (8 * p.unit + p.product_error + 4 * p.lenient_unit) + 4 * p.tiny, rows)

        def theta_error(p: Precision) -> Tensor:
            sizes = run.gradient.abs().flatten(1, -2)
            return p.sum_error(sizes.shape[1], sizes.sum(1)[..., None], run.results["theta"])

        errors = {OUTPUT: output_error, "theta": theta_error}
        return {name: Expected(exact, errors[name]) for name, exact in run.results.items()}


class ShuffleReference(Reference):
    def compute(self, args: Arguments) -> Any:
        result = super().compute(args)
        # torch's CPU kernels give an empty input, or its gradient, the wrong shape.
        return result if result.numel() else args["input"].reshape(self.operator.output_shape(args))

    def moves_data(self, args: Arguments) -> bool:
        return True

    def bounds(self, run: Evaluation) -> Bounds:
        return moved(run)


REFERENCES = [
    *map(ResizeReference, RESIZES),
    GridSampleReference(GRID_SAMPLE),
    AffineGridReference(AFFINE_GRID),
    *map(ShuffleReference, SHUFFLES),
    *map(PatchesReference, (FOLD, UNFOLD)),
    Bounded(CHANNEL_SHUFFLE, Exact()),
]
