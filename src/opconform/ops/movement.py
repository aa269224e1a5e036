"""Padding and pixel shuffles, which only move data."""

from __future__ import annotations

from typing import Any

import torch

from opconform.cases.model import Arguments
from opconform.numerics.expected import Expected
from opconform.ops.base import OUTPUT, UNMATCHABLE, Evaluation, Expectations, Op, Operands, moved


class Movement(Op):
    def moves_data(self, args: Arguments) -> bool:
        return True

    def bounds(self, run: Evaluation) -> Expectations:
        return moved(run)


class Shuffle(Movement):
    def reference(self, args: Arguments) -> Any:
        result = super().reference(args)
        # torch's CPU kernels give an empty input, or its gradient, the wrong shape.
        return result if result.numel() else args["input"].reshape(self.spec.output_shape(args))


class Pad(Movement):
    def check(self, operands: Operands) -> None:
        if operands.args["value"]:  # it must fit the dtype
            torch.constant_pad_nd(operands.input.new_empty(1), (1, 0), operands.args["value"])

    def bounds(self, run: Evaluation) -> Expectations:
        args = run.args
        if args.get("mode") == "circular" and _wraps_past_a_crop(args):
            reason = "the circular pad is wider than what the negative pad leaves, so torch reads uninitialised memory"
            unmatchable = {name: torch.full(result.shape, UNMATCHABLE) for name, result in run.results.items()}
            return {name: Expected(result, undecided=reason) for name, result in unmatchable.items()}
        expectations = moved(run)
        if run.dtype == torch.int64 and self.spec.name == "pad" and abs(args["value"] or 0) > 2**53:
            # F.pad takes the value through a double. Keeping all of it is no fault.
            unrounded = Expected(torch.constant_pad_nd(args["input"], args["pad"], args["value"]))
            expectations[OUTPUT].otherwise = lambda got, precision: unrounded
        return expectations


def _wraps_past_a_crop(args: Arguments) -> bool:
    sides = zip(reversed(args["input"].shape), args["pad"][::2], args["pad"][1::2])
    return any(max(left, right) > size + min(left, 0) + min(right, 0) for size, left, right in sides)
