"""Judges a backend's results for one call against the reference, whole or block by block."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from opconform.cases.model import Call, Shape
from opconform.cases.names import OUTPUT, is_result, result_label
from opconform.engine.forms import check_form, forms_of
from opconform.engine.measure import ErrorSums, combined, error_sums
from opconform.engine.pieces import Addend, Piece, PieceVerdict, Totals, refusal, worst_element
from opconform.engine.settings import CheckSettings
from opconform.engine.verdict import Stop, wrong
from opconform.errors import UsageError
from opconform.lazy import lazy
from opconform.numerics.allowances import MEANINGS, TF32
from opconform.numerics.compare import Mismatch
from opconform.numerics.evaluation import Operands, Tensors
from opconform.numerics.precision import FP8, HALVES, Precision
from opconform.numerics.rtol import RtolTally
from opconform.operators.blocks import Block, Region, block_operands
from opconform.operators.registry import get_reference
from opconform.results.metrics import Metrics, Standards
from opconform.results.model import Result, Status, Symptom, Worst
from opconform.tensors.threads import map_blocks
from opconform.tensors.values import TORCH_DTYPES

Found = TypeVar("Found")


class Judge:
    """`shapes` shows whether the CPU accepts the call, so ask for it before the kernel runs."""

    def __init__(self, call: Call, operands: Operands, settings: CheckSettings, *, large: bool = False) -> None:
        self.call, self.operands, self.settings = call, operands, settings
        self.reference = get_reference(call.op)
        self._in_blocks = large and call.output_shape is not None and not call.is_second_order
        allowed = settings.allow.for_operator(call.op)
        allowed = allowed if self.reference.uses_matmul else allowed - {TF32}
        self._whole = Piece(self.reference, operands, TORCH_DTYPES[call.dtype], allowed)
        #: The tensors behind the last verdict's worst element. A call that is judged in blocks keeps none.
        self.mismatch: Mismatch | None = None

    @lazy
    def shapes(self) -> dict[str, Shape]:
        """Of the results."""
        if self._in_blocks:
            return {name: each.shape or () for name, each in self.call.results.items()}
        expectations = self._whole.expectations
        shapes = {name: tuple(each.exact.shape) for name, each in expectations.items() if is_result(name)}
        if shapes.keys() != self.call.results.keys():
            reason = f"the reference gives {len(shapes)} results, but {len(self.call.results)} on blank tensors"
            raise Stop(Result(Status.INVALID, f"{reason}; declare the operator's results"))
        return shapes

    def verdict(self, results: Tensors) -> Result:
        """`results` holds results and derivatives by name, all on the CPU."""
        self.mismatch = None
        forms = forms_of(self.call, self.shapes)
        for name, got in results.items():
            if failure := check_form(forms, name, got):
                return failure
        self._whole.got = results
        verdict = self._by_rtol(results) if self.settings.check == "rtol" else self._by_bounds(results)
        if self.settings.standards is not None:
            verdict.metrics = self._metrics(results, self.settings.standards)
        return verdict

    def _by_bounds(self, results: Tensors) -> Result:
        try:
            if self._in_blocks:
                parts = self._in_each_block(results, _judge_and_forget, map_blocks)
            else:
                parts = [self._whole.judge(name, got, ()) for name, got in results.items()]
        except UsageError as error:  # bounds are built only when they are needed
            raise Stop(refusal(error)) from None
        verdict, self.mismatch = _summary(parts, results)
        return verdict

    @lazy
    def _blocks(self) -> list[Block]:
        shape = self.shapes[OUTPUT]
        return [Block()] if 0 in shape else list(self.reference.blocks(self.operands, shape))

    def _piece(self, block: Block) -> Piece:
        return Piece(self.reference, block_operands(self.operands, block), self._whole.dtype, self._whole.allowed)

    def _term(self, block: Block, piece: Piece, name: str, precision: Precision) -> Addend:
        return piece.term(name, block.inputs.get(name, ()), replace(precision, blocks=len(self._blocks)))

    def _terms(self, name: str, precision: Precision) -> Iterator[Addend]:
        return (self._term(block, self._piece(block), name, precision) for block in self._blocks)

    def _in_each_block(
        self,
        results: Tensors,
        judge: Callable[[Piece, str, Tensor, Region], Found],
        mapper: Callable[..., Iterable[Any]],
    ) -> list[Found]:
        """What `judge` says of each result's part in each block, and then of the gradients that blocks add up to."""
        precisions = {name: self._whole.precision(got.dtype, self._whole.allowed) for name, got in results.items()}

        def in_block(block: Block) -> tuple[list[Found], dict[str, Addend]]:
            piece, found, terms = self._piece(block), [], {}
            piece.got = {name: each[block.results.get(name, ())] for name, each in results.items() if is_result(name)}
            for name in results:
                if name in block.summed:
                    terms[name] = self._term(block, piece, name, precisions[name])
                elif block.judged is None or name in block.judged:
                    region = (block.results if is_result(name) else block.inputs).get(name, ())
                    found.append(judge(piece, name, results[name][region], region))
            return found, terms

        everything, totals = [], Totals(self._whole, self._terms)
        for found, terms in mapper(in_block, self._blocks):
            everything += found
            for name, term in terms.items():
                totals.add(name, precisions[name], term)
        return everything + [judge(totals, name, results[name][()], ()) for name in totals.expectations]

    def _metrics(self, results: Tensors, standards: Standards) -> dict[str, Metrics]:
        """Of the results that have elements, and one right answer to be measured against."""

        def measure(piece: Piece, name: str, got: Tensor, region: Region) -> tuple[str, ErrorSums | None]:
            expected = piece.in_view_of_results(piece.expectations[name])
            return name, None if expected.undecided or not got.numel() else error_sums(got, expected.exact, standards)

        if self._in_blocks:
            parts = self._in_each_block(results, measure, map_blocks)
        else:
            parts = [measure(self._whole, name, got, ()) for name, got in results.items()]
        blocks = {name: [sums for each, sums in parts if each == name] for name in results}
        return {name: combined([*filter(None, sums)], standards) for name, sums in blocks.items() if sums and all(sums)}

    def _by_rtol(self, results: Tensors) -> Result:
        tallies = {name: RtolTally(self.settings.prec, self.settings.prec16) for name in results}
        worst: dict[str, tuple[float, Worst]] = {}
        outliers, errors = dict.fromkeys(results, 0), dict.fromkeys(results, 0.0)

        def count(piece: Piece, name: str, got: Tensor, region: Region) -> str | None:
            expected = piece.in_view_of_results(piece.expectations[name])
            is_rounded = expected.exact.is_floating_point() and not got.is_floating_point()
            target = (expected.exact.round().clamp(0, 255) if is_rounded else expected.exact).to(got.dtype)
            if got.dtype in FP8:
                target, got = target.float(), got.float()
            tallies[name].add(target, got)
            prec = self.settings.prec16 if got.dtype in HALVES else self.settings.prec
            off = ~torch.isclose(got, target, rtol=prec, atol=prec, equal_nan=True)
            if off.any():
                outliers[name] += int(off.sum())
                mismatch = Mismatch(got, target, prec * target.double().abs().clamp(min=1), off)
                found, errors[name] = worst_element(mismatch, region), max(errors[name], mismatch.relative_error())
                worst[name] = max(worst.get(name, found), found, key=lambda each: each[0])
            return expected.undecided

        if self._in_blocks:
            doubts = self._in_each_block(results, count, map)
        else:
            doubts = [count(self._whole, name, got, ()) for name, got in results.items()]
        undecided = next(filter(None, doubts), None)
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


def _judge_and_forget(piece: Piece, name: str, got: Tensor, region: Region) -> PieceVerdict:
    """The tensors of all blocks' mismatches would add up to the whole."""
    return replace(piece.judge(name, got, region), mismatch=None)


def _summary(parts: list[PieceVerdict], results: Tensors) -> tuple[Result, Mismatch | None]:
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
