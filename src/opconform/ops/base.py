"""An operator's reference, and the expectations that it builds from it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Shape
from opconform.numerics.expected import Expected
from opconform.numerics.lazy import lazy
from opconform.numerics.precision import Precision
from opconform.ops.blocks import Block, cut
from opconform.ops.invoke import invoke, torch_function
from opconform.results.model import INDICES, OUTPUT
from opconform.specs.base import Spec

__all__ = [
    "INDICES",
    "OUTPUT",
    "UNMATCHABLE",
    "Evaluation",
    "Expectations",
    "Op",
    "Operands",
    "moved",
    "summed",
    "undecided",
]

#: Stands for a result that the reference cannot give.
UNMATCHABLE = math.pi / 7

Expectations = dict[str, Expected]


@dataclass(frozen=True)
class Operands:
    """A call on real CPU tensors."""

    args: Arguments
    gradient: Tensor | None = None
    wrt: tuple[str, ...] = ()
    #: Known to hold no NaN or infinity, which spares a search.
    finite: bool = False
    #: Known to be independent and far apart, which allows statistical tests.
    spread: bool = False

    @lazy
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.args.items() if isinstance(value, Tensor)}

    @lazy
    def input(self) -> Tensor:
        return next(iter(self.tensors.values()))


@dataclass
class Evaluation:
    """The reference's run: its float64 arguments, and its results by name."""

    op: Op
    args: Arguments
    gradient: Tensor | None
    wrt: tuple[str, ...]
    dtype: torch.dtype
    spread: bool = False
    results: dict[str, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        leaves = {name: self.args[name].detach().requires_grad_() for name in self.wrt}
        with torch.set_grad_enabled(bool(leaves)):
            result = self.op.reference({**self.args, **leaves})
        self.results = dict(zip((OUTPUT, INDICES), result)) if isinstance(result, tuple) else {OUTPUT: result}
        if leaves:
            output = self.results[OUTPUT]
            gradients = torch.autograd.grad(output, list(leaves.values()), self.gradient, materialize_grads=True)
            self.results.update(zip(leaves, gradients), output=output.detach())

    def changed(self, gradient: Tensor | None = None, **args: Any) -> dict[str, Tensor]:
        """The results for other arguments, or for another incoming gradient."""
        return replace(
            self, args={**self.args, **args}, gradient=self.gradient if gradient is None else gradient
        ).results

    @lazy
    def magnitudes(self) -> dict[str, Tensor]:
        """The results on absolute values. Where the operator is a sum of products, that is each sum's size."""
        absolute = {name: value.abs() for name, value in self.args.items() if isinstance(value, Tensor)}
        return self.changed(None if self.gradient is None else self.gradient.abs(), **absolute)

    @lazy
    def counts(self) -> Tensor:
        """For an operator that moves data: how many outputs each input element goes to."""
        return self.changed(torch.ones_like(self.results[OUTPUT]))[self.wrt[0]]


class Op:
    """Says what is right for one operator. Subclasses give `bounds`, and override the rest where it differs."""

    #: Whether devices run it on matrix units, where TF32 applies.
    uses_matmul = False
    #: Whether the input's gradient is free of the input's values.
    is_linear = True

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def reference(self, args: Arguments) -> Any:
        return invoke(torch_function(self.spec.name), self.spec.name, args)

    def bounds(self, run: Evaluation) -> Expectations:
        """An expectation for each of `run.results`."""
        raise NotImplementedError

    def moves_data(self, args: Arguments) -> bool:
        """Whether each output is a copy of an input, so that NaN and infinity are values like any other."""
        return False

    def widens(self, operands: Operands) -> bool:
        """Whether the reference runs in float64. Integers stay as they are, and must match exactly."""
        return operands.input.is_floating_point()

    def check(self, operands: Operands) -> None:
        """Raise what the CPU raises for the call's own dtypes, where float64 would hide it."""
        if len({tensor.dtype for tensor in operands.tensors.values()}) > 1:
            self.reference(operands.args)

    def surely_reached(self, run: Evaluation, marks: Tensor) -> Tensor | bool:
        """Of the outputs that the marked inputs taint in the reference, those that no kernel can keep clear."""
        return True

    def may_reach(self, run: Evaluation, marks: Tensor, spoilt: Tensor) -> Tensor | bool:
        """The other outputs that a correct kernel may taint, by multiplying a marked input by a weight of zero.

        `spoilt` are those that the kernel made non-finite.
        """
        return False

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        name, source = next(iter(operands.tensors.items()))
        axes = self.spec.independent_axes(operands.args)
        for index in cut(source.shape[:axes], source.numel() + math.prod(shape)):
            yield Block({name: index}, index)

    def expect(self, operands: Operands) -> Expectations:
        """Raises whatever the reference raises for a call that the CPU rejects."""
        self.check(operands)
        dtype = torch.float64 if self.widens(operands) else None
        args = {**operands.args, **{name: _dense(tensor, dtype) for name, tensor in operands.tensors.items()}}
        gradient = None if operands.gradient is None else _dense(operands.gradient, dtype)
        run = Evaluation(self, args, gradient, operands.wrt, operands.input.dtype, operands.spread)
        if run.results[OUTPUT].numel() == 0 or operands.input.numel() == 0:
            return self.empty(run)
        if not operands.finite and dtype is not None:
            names = list(operands.tensors)
            tainted = [name for name in names if not args[name].isfinite().all()]
            if set(tainted) - {names[0]} or not (gradient is None or gradient.isfinite().all()):
                return undecided(run, "a weight, a grid or the incoming gradient is not finite")
            if tainted and not self.moves_data(args):
                return self._around_non_finite(run, names[0])
        return self.bounds(run)

    def expect_without_backward(self, operands: Operands, reason: str) -> Expectations:
        """For an undecided call on which torch's own backward would write out of bounds."""
        results = {name: each.exact for name, each in Op.expect(self, Operands(operands.args)).items()}
        results.update({name: torch.full(operands.args[name].shape, UNMATCHABLE) for name in operands.wrt})
        return {name: Expected(result, undecided=reason) for name, result in results.items()}

    def empty(self, run: Evaluation) -> Expectations:
        """Expectations where the input or the output has no elements."""
        return {name: Expected(result) for name, result in run.results.items()}

    def _around_non_finite(self, run: Evaluation, name: str) -> Expectations:
        """NaN and infinity must show where they are summed. Whatever stays finite must be right."""
        marks = ~run.args[name].isfinite()
        expectations = undecided(run, "the input is not finite")
        clean = self.bounds(replace(run, args={**run.args, name: run.args[name].masked_fill(marks, 0)}))
        exact = run.results[OUTPUT]
        required = ~exact.isfinite() & self.surely_reached(run, marks)

        def nearest(got: Tensor, precision: Precision) -> Expected:
            finite = torch.where(required, exact, clean[OUTPUT].exact)
            spoilt = ~got.isfinite()
            reached = ~exact.isfinite() | self.may_reach(run, marks, spoilt)
            return Expected(torch.where(reached & spoilt, got.double(), finite), clean[OUTPUT].error)

        expectations[OUTPUT] = Expected(exact, otherwise=nearest)
        for unaffected in {name, "bias"} & set(run.wrt) if self.is_linear else ():
            expectations[unaffected] = clean[unaffected]
        return expectations


def _dense(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A copy with ordinary strides: the CPU's strided kernels are under test, and never the reference."""
    return tensor.to(dtype or tensor.dtype, memory_format=torch.contiguous_format, copy=True)


def undecided(run: Evaluation, reason: str) -> Expectations:
    """Agreeing with the reference passes. Anything else is undecided."""

    def near(result: Tensor) -> Expected:
        if not result.is_floating_point():
            return Expected(result, undecided=reason)
        return Expected(result, lambda p: 16 * p.unit * result.nan_to_num(0, 0, 0).abs().max(), undecided=reason)

    return {name: near(result) for name, result in run.results.items()}


def summed(run: Evaluation, name: str, terms: int) -> Expected:
    """A result whose elements are sums of at most `terms` products."""
    exact = run.results[name]

    def error(precision: Precision) -> Tensor:
        magnitude = run.magnitudes[name].abs()
        error, undivided = precision.sum_error(terms, magnitude, exact), magnitude * terms
        return precision.unless_overflow(precision.unless_half_overflow(error, undivided), undivided)

    return Expected(exact, error, typical=lambda p: p.typical_error(terms, run.magnitudes[name].abs(), exact))


def moved(run: Evaluation) -> Expectations:
    """Outputs are copies of inputs, and so an input's gradient is the sum of its copies' gradients."""
    expectations = {name: Expected(result) for name, result in run.results.items()}
    for name in run.wrt:
        exact = run.results[name]

        def error(precision: Precision, name: str = name, exact: Tensor = exact) -> Tensor:
            assert run.gradient is not None
            return precision.scatter_error(run.counts, run.changed(run.gradient.abs())[name], exact)

        expectations[name] = Expected(exact, error)
    return expectations
