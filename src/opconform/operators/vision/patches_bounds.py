"""`unfold` copies and `fold` sums, and each is the other's gradient."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from opconform.cases.names import OUTPUT
from opconform.numerics.bounds import exactly
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.reference import Reference
from opconform.operators.vision.patches_spec import FOLD


class PatchesReference(Reference):
    #: Nothing is multiplied, so NaN and infinity reach the pixels that their patches cover, and no others.
    judges_non_finite = True

    def bounds(self, run: Evaluation) -> Bounds:
        bounds, image = exactly(run.results), OUTPUT if self.operator is FOLD else "input"
        if image in bounds and run.dtype.is_floating_point:
            bounds[image] = Expected(run.results[image], partial(_overlap_error, run, image))
        return bounds


def _overlap_error(run: Evaluation, name: str, precision: Precision) -> Tensor:
    wrt, exact = () if name == OUTPUT else run.wrt, run.results[name]
    counts, magnitude = (run.on(change, wrt=wrt).results[name] for change in (torch.ones_like, _finite_size))
    error = precision.scatter_error(counts, magnitude, exact.nan_to_num(0, 0, 0))
    return precision.unless_overflow(error, magnitude)


def _finite_size(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0).abs_()
