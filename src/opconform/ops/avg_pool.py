"""Average pooling."""

from __future__ import annotations

import math

from opconform.ops.base import OUTPUT, Evaluation, Expectations, Op, summed
from opconform.specs.pool import Pool, WindowPool


class AvgPool(Op):
    spec: Pool

    def bounds(self, run: Evaluation) -> Expectations:
        if not run.dtype.is_floating_point:
            return self.empty(run)
        if not isinstance(self.spec, WindowPool):
            return adaptive_average(run, self.spec.rank)
        windows = self.spec.windows(run.args)
        overlap = math.prod(math.ceil(kernel / stride) for kernel, stride, _, _ in windows)
        return _averages(run, self.spec.terms(run.args), overlap)


def adaptive_average(run: Evaluation, rank: int) -> Expectations:
    sizes = list(zip(run.args["input"].shape[-rank:], run.results[OUTPUT].shape[-rank:]))
    window = math.prod(math.ceil(size / out) + 1 for size, out in sizes)
    return _averages(run, window, math.prod(math.ceil(out / size) + 1 for size, out in sizes))


def _averages(run: Evaluation, window: int, overlap: int) -> Expectations:
    return {name: summed(run, name, window if name == OUTPUT else overlap) for name in run.results}
