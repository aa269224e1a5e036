"""The references of the losses."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from opconform.cases.model import Arguments, Shape
from opconform.cases.names import OUTPUT
from opconform.declaration import Operator
from opconform.numerics.bounds import undecided
from opconform.numerics.evaluation import Evaluation, Operands, Tensors
from opconform.numerics.expected import Bounds
from opconform.numerics.steps import Steps
from opconform.numerics.stored import with_stored_steps
from opconform.operators.blocks import BLOCK, Block, Region, cut
from opconform.operators.loss.class_terms import CrossEntropyTerms, NllTerms
from opconform.operators.loss.declared import has_probabilities, reduction_of
from opconform.operators.loss.element_terms import BinaryTerms, SquaredErrorTerms
from opconform.operators.loss.spec import BINARY_CROSS_ENTROPY, CROSS_ENTROPY, MSE_LOSS, NLL_LOSS
from opconform.operators.loss.terms import WHOLE, Terms
from opconform.operators.reference import Reference

#: Kernels write the second derivatives in many ways, most of them longer than the formula's own.
SECOND_ORDER_SLACK = 4


class LossReference(Reference):
    is_linear = False
    judges_non_finite = True

    def __init__(self, operator: Operator, terms: type[Terms]) -> None:
        super().__init__(operator)
        self._terms = terms

    def compute(self, args: Arguments) -> Any:
        """A block of a mean gives its share of the whole."""
        if WHOLE in args:
            total = self.compute({name: args[name] for name in self.operator.params} | {"reduction": "sum"})
            return total / args[WHOLE].value
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using a target size")
            return super().compute(args)

    def bounds(self, run: Evaluation) -> Bounds:
        others = [each for name, each in run.tensors.items() if name not in self._terms.judged]
        if not all(each.isfinite().all() for each in (*others, *run.incoming.values()) if each.is_floating_point()):
            return undecided(run.results, "a target, a weight or the incoming gradient is not finite")
        return self._terms(run).bounds()

    def second_bounds(self, run: Evaluation, directions: Tensors, exact: Tensors) -> Bounds:
        """On every device torch builds these from many kernels."""
        steps = Steps(self._terms(run).formula, SECOND_ORDER_SLACK)
        return with_stored_steps(steps.second_bounds(run, directions, exact), run)

    def blocks(self, operands: Operands, shape: Shape) -> Iterator[Block]:
        """Cuts the samples apart. A sum or a mean is added up over the blocks."""
        args, samples = operands.args, self._samples(operands.args)
        reduction = reduction_of(args)
        adjust: Any = partial(dict, **{WHOLE: self._terms.divisor_of(args)}) if reduction == "mean" else None
        for tile in cut(samples, max(each.numel() for each in operands.tensors.values()), BLOCK):
            regions = self._regions(operands, tile)
            is_cut = [part.stop - part.start < size for part, size in zip(tile, samples)]
            shared = [name for name in operands.wrt if self._is_shared(operands.tensors[name].shape, samples, is_cut)]
            if reduction == "none" or not any(is_cut):
                yield Block(regions, {OUTPUT: tile if reduction == "none" else ()}, summed=tuple(shared))
            else:
                yield Block({**regions, OUTPUT: ()}, {}, adjust, summed=(OUTPUT, *shared))

    def _samples(self, args: Arguments) -> Shape:
        return tuple(torch.broadcast_shapes(args["input"].shape, args["target"].shape))

    def _regions(self, operands: Operands, tile: Region) -> dict[str, Region]:
        return {
            name: tuple(
                part if size > 1 else slice(None) for size, part in zip(each.shape, tile[len(tile) - each.dim() :])
            )
            for name, each in operands.tensors.items()
        }

    def _is_shared(self, shape: Shape, samples: Shape, is_cut: list[bool]) -> bool:
        """Whether a tensor is broadcast along an axis that is cut."""
        aligned = (*[1] * (len(samples) - len(shape)), *shape)
        return any(is_apart and size == 1 for size, is_apart in zip(aligned, is_cut))


class ClassLossReference(LossReference):
    def check(self, operands: Operands) -> None:
        """Widening leaves the classes as they are, so it hides only a mixture of floating-point dtypes."""
        if len({each.dtype for each in operands.tensors.values() if each.is_floating_point()}) > 1:
            super().check(operands)

    def _samples(self, args: Arguments) -> Shape:
        shape = args["input"].shape
        return (shape[0], *shape[2:]) if len(shape) > 1 else ()

    def _regions(self, operands: Operands, tile: Region) -> dict[str, Region]:
        whole_classes = (*tile[:1], slice(None), *tile[1:])
        return {"input": whole_classes, "target": whole_classes if has_probabilities(operands.args) else tile}

    def _is_shared(self, shape: Shape, samples: Shape, is_cut: list[bool]) -> bool:
        return False


REFERENCES = [
    ClassLossReference(CROSS_ENTROPY, CrossEntropyTerms),
    ClassLossReference(NLL_LOSS, NllTerms),
    LossReference(MSE_LOSS, SquaredErrorTerms),
    LossReference(BINARY_CROSS_ENTROPY, BinaryTerms),
]
