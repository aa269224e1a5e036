"""Judges a backend's results for one call against the reference, whole or block by block."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from opconform.engine.settings import CheckSettings
from opconform.engine.verdict import Stop, wrong
from opconform.errors import describe_error
from opconform.numerics.allowances import HALF_ACCUMULATE, HALF_COMPUTE, MEANINGS, TF32
from opconform.numerics.compare import Comparison, Mismatch, compare, largest
from opconform.numerics.lazy import lazy
from opconform.numerics.precision import HALVES, precision_for
from opconform.numerics.rtol import RtolTally
from opconform.ops.base import INDICES, OUTPUT, Expectations, Op, Operands
from opconform.ops.blocks import Block, Index
from opconform.results.model import Result, Status, Symptom, Worst, result_label
from opconform.tensors.threads import map_blocks

Results = dict[str, Tensor]


class Form(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


#: What each result of a call must look like, by name.
Forms = dict[str, Form]

#: Beside its operands, a result this small is zero but for the reference's own rounding.
NOISE = 2.0**-30
#: Any bound admits zero where zero is right. A result then passes if it is this small beside the operands.
NEAR_ZERO = 2.0**-4
#: TF32 disturbs most elements. An error in fewer than this share of them is something else.
WIDESPREAD = 0.2


def expect(op: Op, operands: Operands) -> Expectations:
    """Raises `Stop` if the CPU rejects the call."""
    try:
        return op.expect(operands)
    except Exception as error:
        raise Stop(refusal(error)) from None


def refusal(error: Exception) -> Result:
    text = describe_error(error, 500)
    if isinstance(error, MemoryError) or "allocate memory" in text:
        return Result(Status.SKIPPED, f"the reference ran out of memory: {text}")
    advice = "correct the case, or wrap it in rejects(...) if the backend must raise too"
    return Result(Status.INVALID, f"the CPU rejects this call ({text}); {advice}")


def forms_of(tensors: dict[str, Tensor], output_shape: tuple[int, ...]) -> Forms:
    """A gradient is like its tensor, and the output has the first tensor's dtype."""
    forms = {name: Form(each.dtype, each.shape) for name, each in tensors.items()}
    output = Form(next(iter(forms.values())).dtype, output_shape)
    return {INDICES: Form(torch.int64, output_shape), **forms, OUTPUT: output}


def check_form(forms: Forms, name: str, got: Tensor) -> Result | None:
    dtype, shape = forms[name]
    if got.dtype != dtype:
        return wrong(Symptom.DTYPE, f"{result_label(name)}: dtype {got.dtype}, expected {dtype}", name)
    if got.shape != shape:
        return wrong(Symptom.SHAPE, f"{result_label(name)}: shape {list(got.shape)}, expected {list(shape)}", name)
    return None


@dataclass
class _Part:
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


class Judge:
    """`output_shape` shows whether the CPU accepts the call, so ask for it before the kernel runs."""

    def __init__(self, op: Op, operands: Operands, settings: CheckSettings, *, in_blocks: bool = False) -> None:
        self.op, self.operands, self.settings, self.in_blocks = op, operands, settings, in_blocks
        self.allowed = settings.allow.for_operator(op.spec.name)
        if not op.uses_matmul:
            self.allowed -= {TF32}
        self._whole = _Piece(self, operands)
        #: The tensors behind the last verdict's worst element. A call that is judged in blocks keeps none.
        self.mismatch: Mismatch | None = None

    @lazy
    def output_shape(self) -> tuple[int, ...]:
        shape = self.op.spec.output_shape(self.operands.args) if self.in_blocks else None
        return tuple(self._whole.expectations[OUTPUT].exact.shape) if shape is None else shape

    def verdict(self, results: Results) -> Result:
        """`results` holds the output, any indices, and any gradients by their tensors' names, all on the CPU."""
        self.mismatch = None
        forms = forms_of(self.operands.tensors, self.output_shape)
        for name, got in results.items():
            if failure := check_form(forms, name, got):
                return failure
        if self.settings.check == "rtol":
            return self._by_rtol(results)
        if not self.in_blocks:
            parts = [self._whole.judge(name, got, ()) for name, got in results.items()]
        else:
            judged = map_blocks(lambda block: self._judge_block(block, results), self._blocks())
            parts = [part for some in judged for part in some]
        verdict, self.mismatch = _summary(parts, results)
        return verdict

    def _blocks(self) -> Iterable[Block]:
        if not self.in_blocks or 0 in self.output_shape or self.op.spec.output_shape(self.operands.args) is None:
            return [Block()]
        return self.op.blocks(self.operands, self.output_shape)

    def _piece(self, block: Block, results: Results) -> tuple[_Piece, dict[str, Index]]:
        """The block as a call, and where each result that it decides lies."""
        whole = self.operands
        places = {
            name: block.output if name in (OUTPUT, INDICES) else block.inputs.get(name, ())
            for name in results
            if block.judged is None or name in block.judged
        }
        if not self.in_blocks:
            return self._whole, places
        args = {**whole.args, **{name: each[block.inputs.get(name, ())] for name, each in whole.tensors.items()}}
        wrt = tuple(name for name in whole.wrt if name in places)
        gradient = whole.gradient[block.output] if wrt and whole.gradient is not None else None
        piece = replace(whole, args=block.adjust(args) if block.adjust else args, gradient=gradient, wrt=wrt)
        return _Piece(self, piece), places

    def _judge_block(self, block: Block, results: Results) -> list[_Part]:
        piece, places = self._piece(block, results)
        parts = [piece.judge(name, results[name][index], index) for name, index in places.items()]
        return [replace(part, mismatch=None) for part in parts]  # its tensors would add up to the whole

    def _by_rtol(self, results: Results) -> Result:
        tallies = {name: RtolTally(self.settings.prec, self.settings.prec16) for name in results}
        worst: dict[str, tuple[float, Worst]] = {}
        outliers, errors, undecided = dict.fromkeys(results, 0), dict.fromkeys(results, 0.0), None
        for block in self._blocks():
            piece, places = self._piece(block, results)
            for name, index in places.items():
                got, expected = results[name][index], piece.expectations[name]
                target = expected.exact if got.is_floating_point() or got.dtype == expected.exact.dtype else None
                target = (expected.exact.round().clamp(0, 255) if target is None else target).to(got.dtype)
                tallies[name].add(target, got)
                undecided = undecided or expected.undecided
                prec = self.settings.prec16 if got.dtype in HALVES else self.settings.prec
                off = ~torch.isclose(got, target, rtol=prec, atol=prec, equal_nan=True)
                if off.any():
                    bound = prec * target.double().abs().clamp(min=1)
                    outliers[name] += int(off.sum())
                    mismatch = Mismatch(got, target, bound, off)
                    found, errors[name] = _worst(mismatch, index), max(errors[name], mismatch.relative_error())
                    worst[name] = max(worst.get(name, found), found, key=lambda each: each[0])
        for name, tally in tallies.items():
            if failure := tally.failure():
                if undecided:
                    return Result(Status.UNDECIDED, undecided)
                verdict = wrong(Symptom.VALUES, f"{result_label(name)}: {failure}", name)
                element = worst[name][1] if name in worst else None
                elements, error = results[name].numel(), errors[name] or None
                return replace(verdict, worst=element, wrong=outliers[name], elements=elements, error=error)
        if any(tally.is_vacuous() for tally in tallies.values()):
            return Result(Status.UNDECIDED, "on values this small, the rule would pass an all-zero result too")
        return Result(Status.PASS)


class _Piece:
    """A call, or a block of one, with its expectations."""

    def __init__(self, judge: Judge, operands: Operands) -> None:
        self.op, self.allowed, self.operands = judge.op, judge.allowed, operands
        self.dtype = operands.input.dtype

    @lazy
    def expectations(self) -> Expectations:
        return expect(self.op, self.operands)

    @lazy
    def _half_expectations(self) -> Expectations | None:
        """As if the call were made in float16. None if its values do not fit."""
        whole = self.operands
        args = {name: each.half() if each.is_floating_point() else each for name, each in whole.tensors.items()}
        gradient = None if whole.gradient is None else whole.gradient.half()
        try:
            return self.op.expect(Operands({**whole.args, **args}, gradient, whole.wrt))
        except RuntimeError:
            return None

    def judge(self, name: str, got: Tensor, index: Index) -> _Part:
        comparison = self._compare(name, got, self.allowed)
        if comparison.vacuous and self.allowed:  # the result may not need the allowance
            strict = self._compare(name, got, frozenset())
            comparison = comparison if strict.mismatch else strict
        if comparison.vacuous and self._is_rightly_zero(name, got):
            comparison = Comparison()
        mismatch = comparison.mismatch
        if mismatch is None:
            return _Part(name, comparison.closeness, comparison.undecided)
        excess, worst = _worst(mismatch, index)
        count, explanation = int(mismatch.wrong.sum()), self._explain(name, mismatch)
        cause = explanation or self._possible_cause(name, got)
        return _Part(name, 0, None, count, excess, worst, mismatch, explanation, mismatch.relative_error(), cause)

    def _possible_cause(self, name: str, got: Tensor) -> str | None:
        if got.dtype in HALVES:
            kind = HALF_ACCUMULATE
        elif got.dtype == torch.float32 and self.op.uses_matmul:
            kind = TF32
        else:
            return None
        misses = kind in self.allowed or self._compare(name, got, self.allowed | {kind}, for_a_pass=False).mismatch
        return None if misses else kind

    def _is_rightly_zero(self, name: str, got: Tensor) -> bool:
        operands = [*self.operands.tensors.values(), *filter(torch.is_tensor, [self.operands.gradient])]
        scale = min(filter(None, (largest(each) for each in operands if each.is_floating_point())), default=0)
        return largest(self.expectations[name].exact) <= NOISE * scale and bool((got.abs() <= NEAR_ZERO * scale).all())

    def _compare(self, name: str, got: Tensor, allowed: frozenset[str], *, for_a_pass: bool = True) -> Comparison:
        precision = precision_for(self.dtype, allowed)
        if precision.lenient_unit and not got.isfinite().all():
            precision = replace(precision, half_overflows=True)
        comparison = compare(
            got, self.expectations[name], precision, spread=self.operands.spread, for_a_pass=for_a_pass
        )
        if comparison.mismatch and HALF_COMPUTE in allowed and self.dtype == torch.float32 and self._half_expectations:
            precision = precision_for(torch.float16, frozenset({HALF_ACCUMULATE}))
            rounding = torch.float16 if got.is_floating_point() else None
            in_half = compare(got, self._half_expectations[name], precision, rounding=rounding)
            return comparison if in_half.mismatch else in_half
        return comparison

    def _explain(self, name: str, mismatch: Mismatch) -> str | None:
        """The undeclared lower precision under which the result would pass, if it bears that precision's marks."""
        got, kinds = mismatch.got, []
        if got.dtype in HALVES:
            kinds.append(HALF_ACCUMULATE)
        elif self.dtype == got.dtype == torch.float32:
            if got.any() and torch.equal(got.nan_to_num(0, 0, 0), got.half().float().nan_to_num(0, 0, 0)):
                kinds.append(HALF_COMPUTE)
            if self.op.uses_matmul and _is_widespread(mismatch):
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


def _worst(mismatch: Mismatch, index: Index) -> tuple[float, Worst]:
    excess = mismatch.excess()
    at = tuple(map(int, np.unravel_index(int(excess.argmax()), excess.shape)))
    corner = [part.start or 0 for part in index] + [0] * len(at)
    numbers = (each[at].item() for each in (mismatch.got, mismatch.expected, mismatch.bound))
    return excess[at].item(), Worst(tuple(a + b for a, b in zip(at, corner)), *numbers)


def _summary(parts: list[_Part], results: Results) -> tuple[Result, Mismatch | None]:
    """The verdict, and the tensors behind its worst element."""
    failed = [part for part in parts if part.wrong]
    if not failed:
        undecided = next((part.undecided for part in parts if part.undecided), None)
        if undecided:
            return Result(Status.UNDECIDED, undecided), None
        return Result(Status.PASS, closeness=max(part.closeness for part in parts)), None
    # A plain error outranks an imprecise one, and the forward result its gradients.
    name = min(failed, key=lambda part: (part.explained_by is not None, list(results).index(part.name))).name
    also, error = sorted({part.name for part in failed} - {name}), max(part.error for part in failed)
    causes = {part.possible_cause for part in failed}
    failed = [part for part in failed if part.name == name]
    worst = max(failed, key=lambda part: (part.explained_by is None, part.excess))
    count, elements = sum(part.wrong for part in failed), results[name].numel()
    statistic = worst.mismatch and worst.mismatch.statistic
    reason = f"{result_label(name)}: {statistic or f'{count} of {elements} elements are wrong'}"
    if kind := worst.explained_by:
        reason += f"; explained by {MEANINGS[kind]} (--allow {kind})"
    status = Status.IMPRECISE if kind else Status.WRONG
    symptom = Symptom.STATISTICS if statistic else Symptom.VALUES
    cause = causes.pop() if len(causes) == 1 and not kind else None
    verdict = Result(
        status,
        reason,
        symptom,
        name,
        worst=worst.worst,
        wrong=count,
        elements=elements,
        also=also or None,
        error=error,
        precision=kind,
        possible_cause=cause,
    )
    return verdict, worst.mismatch
