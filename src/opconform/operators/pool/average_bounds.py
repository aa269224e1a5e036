"""Average pooling."""

from __future__ import annotations

import math

from opconform.cases.names import OUTPUT
from opconform.numerics.bounds import exactly, summed
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.expected import Bounds
from opconform.operators.pool.spec import Pool, WindowPool
from opconform.operators.reference import Reference


class AvgPoolReference(Reference):
    operator: Pool

    def bounds(self, run: Evaluation) -> Bounds:
        if not run.dtype.is_floating_point:
            return exactly(run.results)
        if not isinstance(self.operator, WindowPool):
            return adaptive_average(run, self.operator.rank)
        windows = self.operator.windows(run.args)
        overlap = math.prod(math.ceil(kernel / stride) for kernel, stride, _, _ in windows)
        return _averages(run, self.operator.terms(run.args), overlap)


def adaptive_average(run: Evaluation, rank: int) -> Bounds:
    sizes = list(zip(run.args["input"].shape[-rank:], run.results[OUTPUT].shape[-rank:]))
    window = math.prod(math.ceil(size / out) + 1 for size, out in sizes)
    return _averages(run, window, math.prod(math.ceil(out / size) + 1 for size, out in sizes))


def _averages(run: Evaluation, window: int, overlap: int) -> Bounds:
    return {name: summed(run, name, window if name == OUTPUT else overlap) for name in run.results}
