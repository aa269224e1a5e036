"""Judges the results of one piece of a call: the whole of it, a block, or the gradients that all blocks add to."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opconform.cases.names import is_result
from opconform.engine.verdict import Stop
from opconform.errors import UsageError, describe_error
from opconform.lazy import lazy
from opconform.numerics.allowances import HALF_ACCUMULATE, HALF_COMPUTE, TF32
from opconform.numerics.compare import Comparison, Mismatch, compare, largest
from opconform.numerics.evaluation import Operands
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import HALVES, Bound, Precision, precision_for
from opconform.operators.blocks import Region
from opconform.operators.reference import Reference
from opconform.results.model import Result, Status, Worst

#: Beside its operands, a result this small is zero but for the reference's own rounding.
NOISE = 2.0**-30
#: Any bound admits zero where zero is right. A result then passes if it is this small beside the operands.
NEAR_ZERO = 2.0**-4
#: TF32 disturbs most elements. An error in fewer than this share of them is something else.
WIDESPREAD = 0.2


def refusal(error: Exception) -> Result:
    text = describe_error(error, 500)
    if isinstance(error, MemoryError) or "allocate memory" in text:
        return Result(Status.SKIPPED, f"the reference ran out of memory: {text}")
    if isinstance(error, UsageError):
        return Result(Status.INVALID, f"the operator's bound cannot be used: {error}")
    advice = "correct the case, or wrap it in rejects(...) if the backend must raise too"
    return Result(Status.INVALID, f"the CPU rejects this call ({text}); {advice}")


@dataclass
class PieceVerdict:
    """The outcome for one result in one block."""

    name: str
    closeness: float = 0.0
    undecided: str | None = None
    wrong: int = 0
    excess: float = 0.0
    worst: Worst | None = None
    mismatch: Mismatch | None = None
    explained_by: str | None = None
    error: float = 0.0
    possible_cause: str | None = None


class Addend(NamedTuple):
    """What one block adds to a region of a gradient."""

    region: Region
    exact: Tensor
    error: Bound
    undecided: str | None


class Piece:
    """A call, or a block of one. `dtype` is the call's own, and `allowed` are the lower precisions that it may use."""

    def __init__(self, reference: Reference, operands: Operands, dtype: torch.dtype, allowed: frozenset[str]) -> None:
        self.reference, self.operands, self.dtype, self.allowed = reference, operands, dtype, allowed
        #: The kernel's results for this piece.
        self.got: dict[str, Tensor] = {}

    def in_view_of_results(self, expected: Expected) -> Expected:
        return expected.given(self.got) if expected.given else expected

    @lazy
    def expectations(self) -> Bounds:
        """Raises `Stop` if the CPU rejects the call."""
        try:
            return self.reference.expect(self.operands)
        except Exception as error:
            raise Stop(refusal(error)) from None

    @lazy
    def _half_expectations(self) -> Bounds | None:
        """As if the call were made in float16. None if its values do not fit."""
        halves = self.operands.mapped(lambda each: each.half() if each.is_floating_point() else each)
        try:
            return self.reference.expect(replace(halves, finite=False, spread=False))
        except RuntimeError:
            return None

    def precision(self, result: torch.dtype, allowed: frozenset[str]) -> Precision:
        """A result is as precise as its own dtype, but a float64 one need be no better than the call's."""
        is_widened = result == torch.float64 and self.dtype.is_floating_point
        dtype = result if result.is_floating_point and not is_widened else self.dtype
        return precision_for(dtype, allowed, self.dtype if self.dtype in HALVES else None)

    def term(self, name: str, region: Region, precision: Precision) -> Addend:
        expected = self.expectations[name]
        exact = expected.exact
        error = expected.error(precision) if expected.error else precision.sum_error(1, exact.abs(), exact)
        return Addend(region, exact, error, expected.undecided)

    def judge(self, name: str, got: Tensor, index: Region) -> PieceVerdict:
        comparison = self._compare(name, got, self.allowed)
        if comparison.vacuous and self.allowed:  # the result may not need the allowance
            strict = self._compare(name, got, frozenset())
            comparison = comparison if strict.mismatch else strict
        if comparison.vacuous and self._is_rightly_zero(name, got):
            comparison = Comparison()
        mismatch = comparison.mismatch
        if mismatch is None:
            return PieceVerdict(name, comparison.closeness, comparison.undecided)
        excess, worst = worst_element(mismatch, index)
        count, explanation = int(mismatch.wrong.sum()), self._explain(name, mismatch)
        cause = explanation or self._possible_cause(name, got)
        return PieceVerdict(
            name, 0, None, count, excess, worst, mismatch, explanation, mismatch.relative_error(), cause
        )

    def _may_be_half(self, got: Tensor) -> bool:
        return got.dtype in HALVES or (self.dtype in HALVES and got.is_floating_point())

    def _possible_cause(self, name: str, got: Tensor) -> str | None:
        if self._may_be_half(got):
            kind = HALF_ACCUMULATE
        elif got.dtype == torch.float32 and self.reference.uses_matmul:
            kind = TF32
        else:
            return None
        misses = kind in self.allowed or self._compare(name, got, self.allowed | {kind}, for_a_pass=False).mismatch
        return None if misses else kind

    def _is_rightly_zero(self, name: str, got: Tensor) -> bool:
        operands = self.operands.every_tensor()
        scale = min(filter(None, (largest(each) for each in operands if each.is_floating_point())), default=0)
        return largest(self.expectations[name].exact) <= NOISE * scale and bool((got.abs() <= NEAR_ZERO * scale).all())

    def _compare(self, name: str, got: Tensor, allowed: frozenset[str], *, for_a_pass: bool = True) -> Comparison:
        precision = self.precision(got.dtype, allowed)
        if precision.lenient_unit and not got.isfinite().all():
            precision = replace(precision, half_overflows=True)
        expected = self.in_view_of_results(self.expectations[name])
        comparison = compare(got, expected, precision, spread=self.operands.spread, for_a_pass=for_a_pass)
        if comparison.mismatch and HALF_COMPUTE in allowed and self.dtype == torch.float32 and self._half_expectations:
            precision = precision_for(torch.float16, frozenset({HALF_ACCUMULATE}))
            rounding = torch.float16 if got.is_floating_point() else None
            in_half = compare(got, self.in_view_of_results(self._half_expectations[name]), precision, rounding=rounding)
            return comparison if in_half.mismatch else in_half
        return comparison

    def _explain(self, name: str, mismatch: Mismatch) -> str | None:
        """The undeclared lower precision under which the result would pass, if it bears that precision's marks."""
        got, kinds = mismatch.got, []
        if self._may_be_half(got):
            kinds.append(HALF_ACCUMULATE)
        elif self.dtype == got.dtype == torch.float32:
            if got.any() and torch.equal(got.nan_to_num(0, 0, 0), got.half().float().nan_to_num(0, 0, 0)):
                kinds.append(HALF_COMPUTE)
            if self.reference.uses_matmul and _is_widespread(mismatch):
                kinds.append(TF32)
        if kinds and mismatch.is_gross() and not self._is_rightly_zero(name, got):
            return None
        for kind in kinds:
            comparison = self._compare(name, got, self.allowed | {kind}, for_a_pass=False)
            if comparison.mismatch is None and (comparison.undecided is None or comparison.vacuous):
                return kind
        return None


def _is_widespread(mismatch: Mismatch) -> bool:
    error = (mismatch.got - mismatch.expected).abs()
    return int((error > error.max() / 64).sum()) >= WIDESPREAD * int(mismatch.expected.count_nonzero())


def worst_element(mismatch: Mismatch, index: Region) -> tuple[float, Worst]:
    excess = mismatch.excess()
    at = tuple(map(int, np.unravel_index(int(excess.argmax()), excess.shape)))
    corner = [part.start or 0 for part in index] + [0] * len(at)
    numbers = (each[at].item() for each in (mismatch.got, mismatch.expected, mismatch.bound))
    return excess[at].item(), Worst(tuple(a + b for a, b in zip(at, corner)), *numbers)


class Totals(Piece):
    """The gradients of a large call to which every block adds a term."""

    def __init__(self, whole: Piece, terms_of: Callable[[str, Precision], Iterable[Addend]]) -> None:
        """`terms_of` goes over the blocks again. Only the explanation of a failure needs that."""
        super().__init__(whole.reference, whole.operands, whole.dtype, whole.allowed)
        self._terms_of = terms_of
        self._errors: dict[tuple[str, Precision], Tensor] = {}
        self.expectations = {}
        self._half_expectations = None

    def add(self, name: str, precision: Precision, term: Addend) -> None:
        if name not in self.expectations:
            self.expectations[name] = Expected(self._zeros(name), partial(self._error, name))
            self._errors[name, precision] = self._zeros(name)
        total = self.expectations[name]
        total.exact[term.region] += term.exact
        total.undecided = total.undecided or term.undecided
        self._errors[name, precision][term.region] += term.error

    def _zeros(self, name: str) -> Tensor:
        """Among the results, only a single number can be such a sum."""
        return torch.zeros(() if is_result(name) else self.operands.tensors[name].shape, dtype=torch.float64)

    def _error(self, name: str, precision: Precision) -> Tensor:
        if (name, precision) not in self._errors:
            self._errors[name, precision] = error = self._zeros(name)
            for term in self._terms_of(name, precision):
                error[term.region] += term.error
        return self._errors[name, precision]
