"""What the losses' declarations need beyond the usual words: reductions, and targets that name or weigh classes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from opconform.cases.model import Arguments, Call, Fill, Shape, TensorSpec
from opconform.cases.vocabulary import DTYPES
from opconform.declaration import Operator
from opconform.declaration.axes import parse_pattern
from opconform.declaration.binding import Binder, Binding

TARGET = "target"


def reduction_of(args: Arguments) -> str:
    """torch's deprecated flags win over `reduction`, and each is true unless it is given."""
    average, reduce = args["size_average"], args["reduce"]
    if average is None and reduce is None:
        return "mean" if args["reduction"] == "elementwise_mean" else args["reduction"]
    return "none" if reduce is not None and not reduce else "sum" if average is not None and not average else "mean"


def has_probabilities(args: Arguments) -> bool:
    """Whether a target weighs every class, instead of naming one. As in torch, its shape tells, except for nll_loss."""
    return "label_smoothing" in args and tuple(args[TARGET].shape) == tuple(args["input"].shape)


class Loss(Operator):
    def drop_redundant(self, args: Arguments) -> None:
        args.update(reduction=reduction_of(args), size_average=None, reduce=None)

    def check_dtypes(self, tensors: Mapping[str, Any]) -> None:
        """A target or a weight may be a mask, wherever the CPU takes one."""
        super().check_dtypes({name: each for name, each in tensors.items() if name == "input" or each.dtype != "bool"})

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        return super().result_shapes(args) if reduction_of(args) in ("none", "mean", "sum") else None

    def terms(self, args: Arguments) -> int:
        return 1

    def pieces(self, call: Call) -> int:
        return math.prod(call.input.shape)


class _TargetBinder(Binder):
    """Gives a target of probabilities the input's axes."""

    for_probabilities: Binder

    def bind(self, args: Arguments) -> Binding | None:
        if has_probabilities(args):
            return self.for_probabilities.bind(args)
        if len(args["input"].shape) == 1 and tuple(args[TARGET].shape) == (1,):  # torch takes this for one sample too
            args = {**args, TARGET: TensorSpec("i64", ())}
        return super().bind(args)


class ClassLoss(Loss):
    """Its target holds a class, or `ignore_index`, for each sample. That of cross entropy may hold probabilities."""

    def __init__(self, name: str, **declaration: Any) -> None:
        super().__init__(name, **declaration)
        self.binder = binder = _TargetBinder(self.params, self.patterns, self.axes)
        patterns = {**self.patterns, TARGET: parse_pattern(self.tensor_params["input"].axes)}
        binder.for_probabilities = Binder(self.params, patterns, self.axes)

    def canonical(self, args: Arguments) -> Arguments:
        args = super().canonical(args)
        if args[TARGET].fill is None and (fill := self.plain_fill(TARGET, args)):
            args[TARGET] = self.params[TARGET].read(replace(args[TARGET], fill=fill))
        return args

    def plain_fill(self, tensor: str, args: Arguments) -> Fill | None:
        if tensor != TARGET or DTYPES[args[TARGET].dtype].is_float:
            return super().plain_fill(tensor, args)
        return Fill("ints", (0, min(max(_classes(args) - 1, 0), int(DTYPES[args[TARGET].dtype].highest))))

    def recorded_fill(self, tensor: str, fill: Fill | None, args: Arguments) -> Fill | None:
        """A range that reaches out to `ignore_index` also spans numbers that are no class."""
        if tensor != TARGET or fill is None or fill.kind != "ints" or _are_classes(fill, args):
            return fill
        last, ignored = _classes(args) - 1, args["ignore_index"]
        if any(end != ignored and not 0 <= end <= last for end in fill.args):
            return fill
        return Fill("values", (last, 0, ignored, last // 2, last // 3, ignored, last - last // 5))

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        """A target out of range has no result, so even a large case meets the CPU's refusal before any kernel."""
        target = args[TARGET]
        if isinstance(target, TensorSpec):
            if target.is_float != has_probabilities(args):
                return None
            if target.numel and not target.is_float and target.fill and not _are_classes(target.fill, args):
                return None
        return super().result_shapes(args)

    def extents(self, args: Arguments) -> dict[str, int]:
        """One sample's target of shape [1] fits no axis, so such a call keeps its sizes."""
        is_odd = len(args["input"].shape) == len(args[TARGET].shape) and not has_probabilities(args)
        return {} if is_odd else super().extents(args)

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        """Classes that are gone become the last one, and what was ignored stays so."""
        args = super().resized(args, extents)
        target, last = args[TARGET], _classes(args) - 1
        if target.is_float or target.fill is None or target.fill.kind not in ("ints", "values"):
            return args
        kept = args["ignore_index"] if target.fill.kind == "values" else None
        values = tuple(each if each == kept else min(each, last) for each in target.fill.args)
        return {**args, TARGET: replace(target, fill=Fill(target.fill.kind, values))}

    def with_lower_ranks(self, args: Arguments) -> Iterator[Arguments]:
        """The rank of the space follows from the input's, so the declaration lists none to go down to."""
        binding = self.binder.bind(args)
        for slot, size in sorted(binding.sizes.items()) if binding else ():
            if binding and size == 1 and slot[0] == "space":
                yield self.binder.without(args, binding, slot)

    def pieces(self, call: Call) -> int:
        return call.input.numel // max(_classes(call.args), 1)


def _classes(args: Arguments) -> int:
    shape = args["input"].shape
    return shape[len(shape) > 1] if shape else 1


def _are_classes(fill: Fill, args: Arguments) -> bool:
    """Whether it gives only classes and `ignore_index`, as far as the line tells."""
    classes, ignored = _classes(args), args["ignore_index"]
    if fill.kind == "ints":
        low, high = fill.args
        return low + (low == ignored) > high - (high == ignored) or (
            low + (low == ignored) >= 0 and high - (high == ignored) < classes
        )
    return fill.kind != "values" or all(each == ignored or 0 <= each < classes for each in fill.args)
