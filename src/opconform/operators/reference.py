"""What is right for an operator: its float64 reference, and the bounds around that."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, Shape, with_tensors
from opconform.cases.names import GRADIENT, OUTPUT, incoming_name, second_name
from opconform.declaration.operator import Operator
from opconform.numerics.bounds import added_up, exactly, undecided
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds, Expected
from opconform.numerics.precision import Precision
from opconform.operators.blocks import Block, declared_blocks
from opconform.operators.invoke import invoke, torch_function
from opconform.tensors.values import TORCH_DTYPES

#: Stands for a result that the reference cannot give.
UNMATCHABLE = math.pi / 7


class Reference:
    """Subclasses give `bounds`, and override the rest where it differs. `Bounded` is the one that most need."""

    #: Whether devices run it on matrix units, where TF32 applies.
    uses_matmul = False
    #: Whether it is linear in each tensor, apart from its `offsets`.
    is_linear = True
    #: Whether `bounds` says itself what may come of NaN and infinity in any input.
    judges_non_finite = False
    #: Whether a user may register it again with an activation after it.
    takes_activation = False
    #: The arguments that are only added to the result, each with the value that adds nothing.
    offsets: Mapping[str, Any] = {}

    def __init__(self, operator: Operator) -> None:
        self.operator = operator

    def for_twin(self, twin: Operator) -> Reference:
        """The same reference, for the operator's twin that works in place."""
        reference = copy.copy(self)
        reference.operator = twin
        return reference

    def settled(self, args: Arguments) -> Arguments:
        """Real arguments, with whatever torch derives from their dtypes spelled out, since float64 would change it."""
        return args

    def compute(self, args: Arguments) -> Any:
        """What the operator returns. It may write into its arguments, as the operator does."""
        return invoke(torch_function(self.operator, args), self.operator, args)

    def results(self, args: Arguments) -> Tensors:
        """The results by name. The arguments are left as they are."""
        destination, updated = self.operator.destination(args), self.operator.updated(args)
        if destination or updated:
            args = with_tensors(args, {name: args[name].clone() for name in (destination, *updated.values()) if name})
        returned = self.compute(args)
        if isinstance(returned, Tensor):
            results = {OUTPUT: returned}
        else:
            results = dict(zip(self.operator.returned_names(args, len(returned)), returned))
        return results | {name: args[tensor] for name, tensor in updated.items()}

    def bounds(self, run: Evaluation) -> Bounds:
        """For each of `run.results`."""
        raise NotImplementedError

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """For the second derivatives `exact`, on finite data. This rule is for a linear operator.

        Each is a sum of first-order results, of calls in which one tensor has been replaced by its direction.
        """
        factors = tuple(name for name in run.wrt if name not in self.offsets)
        turned = {
            name: self.bounds(replace(run, args={**run.args, **self.offsets, name: directions[name]}, wrt=factors))
            for name in factors
        }
        parts = {name: [each[name] for other, each in turned.items() if other != name] for name in factors}
        parts[GRADIENT] = [each[OUTPUT] for each in turned.values()]
        bounds = exactly(exact)
        for name, terms in parts.items():
            is_alone = len(terms) == 1 and (name != GRADIENT or factors == run.wrt)
            bounds[second_name(name)] = terms[0] if is_alone else added_up(exact[second_name(name)], terms)
        return bounds

    def moves_data(self, args: Arguments) -> bool:
        """Whether each output is a copy of an input, so that NaN and infinity are values like any other."""
        return False

    def widens(self, operands: Operands) -> bool:
        """Whether integers go to float64 too. Otherwise they stay as they are, and must match exactly."""
        return False

    def check(self, operands: Operands) -> None:
        """Raise what the CPU raises for the call's own dtypes, where float64 would hide it."""
        if len({tensor.dtype for tensor in operands.tensors.values()}) > 1:
            with torch.no_grad():
                self.results(operands.mapped(Tensor.contiguous).args)

    def harms_torch(self, args: Arguments) -> bool:
        """Whether torch's own backward pass on the CPU may corrupt memory, in the call's real dtype and layout."""
        return False

    def surely_reached(self, run: Evaluation, marks: Tensor) -> Tensor | bool:
        """Of the outputs that the marked inputs taint in the reference, those that no kernel can keep clear."""
        return True

    def may_reach(self, run: Evaluation, marks: Tensor, spoilt: Tensor) -> Tensor | bool:
        """The other outputs that a correct kernel may taint, by multiplying a marked input by a weight of zero.

        `spoilt` are those that the kernel made non-finite.
        """
        return False

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        """`shape` is the output's."""
        elements = math.prod(shape) + max(tensor.numel() for tensor in operands.tensors.values())
        return declared_blocks(self.operator, operands, elements)

    def expect(self, operands: Operands) -> Bounds:
        """Raises whatever the reference raises for a call that the CPU rejects."""
        self.check(operands)
        integers_too = self.widens(operands)
        if (args := self.settled(operands.args)) is not operands.args:
            operands = replace(operands, args=args)
        wide = operands.mapped(lambda tensor: _dense(tensor, integers_too or tensor.is_floating_point()))
        dtype = self.operator.main_dtype(operands.args)
        dtype = TORCH_DTYPES[dtype] if isinstance(dtype, str) else dtype
        args = widened_dtypes(wide.args)
        run = Evaluation(self.operator, self.results, args, wide.incoming, wide.wrt, dtype, wide.spread, operands.args)
        is_empty = run.results[OUTPUT].numel() == 0 or all(each.numel() == 0 for each in self._values(operands))
        bounds = exactly(run.results) if is_empty else self._first_order(run, wide)
        if not wide.directions:
            return bounds
        exact = run.second_derivatives(wide.directions)
        reason = next((each.undecided for each in bounds.values() if each.undecided), None)
        if not operands.finite and not all(each.isfinite().all() for each in wide.every_tensor()):
            reason = "an input is not finite"
        if is_empty:
            return bounds | exactly(exact)
        return bounds | (undecided(exact, reason) if reason else self.second_bounds(run, wide.directions, exact))

    def _values(self, operands: Operands) -> list[Tensor]:
        """The tensors of the first parameter. Without an element in them there is nothing to round."""
        first = next(iter(operands.tensors)).partition("[")[0]
        return [each for name, each in operands.tensors.items() if name.partition("[")[0] == first]

    def _first_order(self, run: Evaluation, wide: Operands) -> Bounds:
        if not wide.finite and not self.judges_non_finite:
            first = next(iter(wide.tensors))
            tainted = [name for name, each in wide.tensors.items() if not each.isfinite().all()]
            if set(tainted) - {first} or not all(each.isfinite().all() for each in wide.incoming.values()):
                return undecided(run.results, "a weight, a grid or the incoming gradient is not finite")
            if tainted and not self.moves_data(run.args):
                return self._around_non_finite(run, first)
        return self.bounds(run)

    def expect_without_backward(self, operands: Operands, reason: str) -> Bounds:
        """For an undecided call on which torch's own backward would write out of bounds."""
        results = {name: each.exact for name, each in Reference.expect(self, Operands(operands.args)).items()}
        shapes = {name: operands.tensors[name].shape for name in operands.wrt}
        if operands.directions:
            incoming = {incoming_name(name): each.shape for name, each in operands.incoming.items()}
            shapes |= {second_name(name): shape for name, shape in (shapes | incoming).items()}
        results |= {name: torch.full(shape, UNMATCHABLE) for name, shape in shapes.items()}
        return {name: Expected(result, undecided=reason) for name, result in results.items()}

    def _around_non_finite(self, run: Evaluation, name: str) -> Bounds:
        """NaN and infinity must show where they are summed. Whatever stays finite must be right."""
        marks = ~run.args[name].isfinite()
        bounds = undecided(run.results, "the input is not finite")
        clean = self.bounds(replace(run, args={**run.args, name: run.args[name].masked_fill(marks, 0)}))
        exact = run.results[OUTPUT]
        required = ~exact.isfinite() & self.surely_reached(run, marks)

        def nearest(got: Tensor, precision: Precision) -> Expected:
            finite = torch.where(required, exact, clean[OUTPUT].exact)
            spoilt = ~got.isfinite()
            reached = ~exact.isfinite() | self.may_reach(run, marks, spoilt)
            return Expected(torch.where(reached & spoilt, got.double(), finite), clean[OUTPUT].error)

        bounds[OUTPUT] = Expected(exact, otherwise=nearest)
        for unaffected in {name, *self.offsets} & set(run.wrt) if self.is_linear else ():
            bounds[unaffected] = clean[unaffected]
        return bounds


def _dense(tensor: Tensor, widen: bool) -> Tensor:
    """A copy with ordinary strides: the CPU's strided kernels are under test, and never the reference."""
    return tensor.to(torch.float64 if widen else tensor.dtype, memory_format=torch.contiguous_format, copy=True)


def widened_dtypes(args: Arguments) -> Arguments:
    """With float64 for each floating-point dtype among the arguments."""
    floats = [name for name, value in args.items() if isinstance(value, torch.dtype) and value.is_floating_point]
    return {**args, **dict.fromkeys(floats, torch.float64)} if floats else args
