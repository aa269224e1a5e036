"""Padding, which only moves data."""

from __future__ import annotations

from types import MappingProxyType

import torch

from opconform.cases.model import Arguments
from opconform.cases.names import OUTPUT
from opconform.numerics.bounds import moved
from opconform.numerics.evaluation import Evaluation, Operands
from opconform.numerics.expected import Bounds, Expected
from opconform.operators.pad.spec import OPERATORS
from opconform.operators.reference import UNMATCHABLE, Reference


class PadReference(Reference):
    offsets = MappingProxyType({"value": 0})

    def moves_data(self, args: Arguments) -> bool:
        return True

    def check(self, operands: Operands) -> None:
        if operands.args["value"]:  # it must fit the dtype
            torch.constant_pad_nd(operands.input.new_empty(1), (1, 0), operands.args["value"])

    def bounds(self, run: Evaluation) -> Bounds:
        args = run.args
        if args.get("mode") == "circular" and _wraps_past_a_crop(args):
            reason = "the circular pad is wider than what the negative pad leaves, so torch reads uninitialised memory"
            unmatchable = {name: torch.full(result.shape, UNMATCHABLE) for name, result in run.results.items()}
            return {name: Expected(result, undecided=reason) for name, result in unmatchable.items()}
        bounds = moved(run)
        if run.dtype == torch.int64 and self.operator.name == "pad" and abs(args["value"] or 0) > 2**53:
            # F.pad takes the value through a double. Keeping all of it is no fault.
            unrounded = Expected(torch.constant_pad_nd(args["input"], args["pad"], args["value"]))
            bounds[OUTPUT].otherwise = lambda got, precision: unrounded
        return bounds


def _wraps_past_a_crop(args: Arguments) -> bool:
    sides = zip(reversed(args["input"].shape), args["pad"][::2], args["pad"][1::2])
    return any(max(left, right) > size + min(left, 0) + min(right, 0) for size, left, right in sides)


REFERENCES = [PadReference(operator) for operator in OPERATORS]
