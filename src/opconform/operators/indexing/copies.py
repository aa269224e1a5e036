"""The bounds of an operator whose outputs are copies of its inputs, and whose gradients are therefore sums."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from opconform.cases.model import Arguments, tensors_among, with_tensors
from opconform.cases.names import OUTPUT
from opconform.declaration.promotion import is_scalar
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import FP8, HALVES, Precision, precision_for, rounding_of
from opconform.operators.reference import Reference

#: A scale adds two roundings to each term: its own and the product's.
SCALING_STEPS = 2


def error_of_copies(precision: Precision, counts: Tensor, magnitude: Tensor, exact: Tensor) -> Tensor:
    """For sums of `counts` terms. A NaN or an infinity among them gives the same result in any order."""
    error = precision.unless_overflow(precision.scatter_error(counts, magnitude, exact), magnitude * (counts > 1))
    return error.where(exact.isfinite(), 0)


class Copies(Reference):
    judges_non_finite = True

    def check(self, operands: Operands) -> None:
        """float64 would hide a mixture of dtypes, a number that does not fit, and a kernel that fp8 lacks."""
        floats = {each.dtype for each in operands.tensors.values() if each.is_floating_point()}
        has_number = any(is_scalar(operands.args[name]) for name in self.operator.tensor_params)
        if len(floats) > 1 or has_number or not floats.isdisjoint(FP8) or self.unscaled(operands.args):
            with torch.no_grad():
                self.results(operands.mapped(Tensor.contiguous).args)

    def unscaled(self, args: Arguments) -> Arguments:
        """The changes under which each term has the weight 1."""
        return {}

    def output_dtype(self, run: Evaluation) -> torch.dtype:
        return run.dtype

    def half_roundings(self, run: Evaluation, name: str) -> int:
        """How often torch's autograd, on any device, rounds the terms of a gradient before its last sum."""
        return 0

    def expected_output(self, run: Evaluation) -> Expected:
        return Expected(run.results[OUTPUT])

    def bounds(self, run: Evaluation) -> Bounds:
        unscaled = self.unscaled(run.args)
        counts = cache(lambda: run.changed(torch.ones_like(run.gradient), **unscaled))
        magnitudes = cache(lambda: run.changed(run.gradient.abs()))

        def error(name: str, precision: Precision) -> Tensor:
            exact, magnitude = run.results[name], magnitudes()[name].abs()
            terms = counts()[name] + SCALING_STEPS * bool(unscaled) * (counts()[name] > 0)
            output = self.output_dtype(run)
            if precision.dtype == torch.float64 != output:  # the sum is taken in the dtype of the incoming gradient
                precision = replace(precision_for(output), blocks=precision.blocks)
            found = error_of_copies(precision, terms, magnitude, exact)
            if steps := self.half_roundings(run, name):
                found += steps * (precision.half_unit * magnitude + precision.half_tiny * terms).nan_to_num(0, 0, 0)
            if (
                output in HALVES and output != tensors_among(run.real, Tensor)[name].dtype
            ):  # and rounded to it, before it is widened
                unit, tiny = rounding_of(output)
                found += (unit * (exact.abs() + found) + tiny).where(exact.isfinite(), 0)
            return found

        gradients = {name: Expected(run.results[name], partial(error, name)) for name in run.wrt}
        return {OUTPUT: self.expected_output(run), **gradients}

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """Only the derivative by the incoming gradient is not zero. It is the operator itself, on the directions."""
        unscaled = self.unscaled(run.args)

        def on(change: Callable[[Tensor], Tensor], args: Arguments) -> Tensors:
            changed = {name: change(each) for name, each in directions.items()}
            return replace(run, args=with_tensors(run.args, args)).second_derivatives(changed)

        counts = cache(lambda: on(torch.ones_like, unscaled))
        sizes = {name: abs(run.args[name]) for name in unscaled}
        magnitudes = cache(lambda: on(torch.abs, sizes))

        def error(name: str, precision: Precision) -> Tensor:
            terms, magnitude = counts()[name] + SCALING_STEPS * bool(unscaled), magnitudes()[name]
            # Autograd scales a direction, sums its copies and adds the other direction, with a kernel for each step.
            in_steps = (2 * precision.half_unit * magnitude + precision.half_tiny * terms) * (terms > 1)
            return error_of_copies(precision, terms, magnitude, exact[name]) + in_steps

        return {name: Expected(each, partial(error, name)) for name, each in exact.items()}
