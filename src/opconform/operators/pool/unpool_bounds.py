"""Max unpooling. Values are exact; where several inputs of a plane have one index, any of them may be written."""

from __future__ import annotations

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.numerics.bounds import exactly
from opconform.numerics.compare import same_values
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.pool.unpool_spec import MaxUnpool
from opconform.operators.reference import Reference


class MaxUnpoolReference(Reference):
    operator: MaxUnpool
    judges_non_finite = True

    def moves_data(self, args: Arguments) -> bool:
        return True

    def bounds(self, run: Evaluation) -> Bounds:
        bounds, first = exactly(run.results), -self.operator.rank
        indices, exact = run.args["indices"].flatten(first), run.results[OUTPUT].flatten(first)

        def any_at_its_index(marks: Tensor) -> Tensor:
            """For each output, whether one of the inputs that go there is marked."""
            return torch.zeros_like(exact).scatter_add_(-1, indices, marks.double()) > 0

        def written(got: Tensor, precision: Precision) -> Expected:
            values = got.double().flatten(first)
            is_source = any_at_its_index(same_values(values.gather(-1, indices), run.args["input"].flatten(first)))
            return Expected(torch.where(is_source, values, exact).view(got.shape))

        def gathered(got: Tensor, precision: Precision) -> Expected:
            """torch gives the gradient to all inputs with one index. Strictly, those that were overwritten get none."""
            values, right = got.double().flatten(first), run.results["input"].flatten(first)
            is_served = any_at_its_index(same_values(values, right)).gather(-1, indices)
            return Expected(right.masked_fill(is_served & (values == 0), 0).view(got.shape))

        bounds[OUTPUT].otherwise = written
        if run.wrt:
            bounds["input"].otherwise = gathered
        return bounds
