"""Finds the size of each named axis from a call's arguments, and gives arguments and results for other sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from opconform.cases.canonical import MAX_RANK
from opconform.cases.geometry import restride
from opconform.cases.model import Arguments, Fill, Shape, TensorSpec, tensors_among, with_tensors
from opconform.cases.names import member_name
from opconform.declaration.axes import SPATIAL, Axis, Computed, Fixed, Term, Windowed
from opconform.declaration.params import Dim, Index, Param, Shaped, Size, Sizes, Tensor, Tensors

#: One dimension of a named axis: its name, and its place in the group (or, for an axis apart, in the tuple).
Slot = tuple[str, int]
#: For each dimension of a tensor, the slots whose sizes multiply to its size.
Dimensions = tuple[tuple[Slot, ...], ...]


class Arrangement(NamedTuple):
    """Where the axes lie. It depends on the arguments' ranks, and not on their sizes."""

    ranks: dict[str, int]
    #: For each tensor by its name, and for each parameter that holds sizes.
    dimensions: dict[str, Dimensions]
    broadcasting: frozenset[str]
    fixed: dict[Slot, int]
    #: The dimensions as (argument, position, slots), with products last, since they need their other factors.
    steps: tuple[tuple[str, int, tuple[Slot, ...]], ...]


def spelled_out(terms: Sequence[Term], ranks: Mapping[str, int], places: Mapping[str, int] | None = None) -> Dimensions:
    """`places` numbers the axes that each member of a tuple has to itself."""
    dimensions: list[tuple[Slot, ...]] = []
    for term in terms:
        if term.is_group:
            dimensions += [((term.factors[0], place),) for place in range(ranks[term.factors[0]])]
        else:
            dimensions.append(tuple((name, (places or {}).get(name, 0)) for name in term.factors))
    return tuple(dimensions)


@dataclass
class Binding:
    """The axes of one call."""

    arrangement: Arrangement
    sizes: dict[Slot, int]

    def axes(self) -> dict[str, Shape]:
        """Each axis as a tuple of sizes: one for a single axis, and any number for a group."""
        found: dict[str, Shape] = dict.fromkeys(self.arrangement.ranks, ())
        for (name, _), size in sorted(self.sizes.items()):
            found[name] = (*found.get(name, ()), size)
        return found

    def size(self, slots: Sequence[Slot]) -> int:
        return math.prod([self.sizes[slot] for slot in slots])


class Binder:
    """The shaped parameters of one operator, with its axes."""

    def __init__(
        self, params: Mapping[str, Param], patterns: Mapping[str, tuple[Term, ...]], axes: Mapping[str, Axis]
    ) -> None:
        self._params, self._patterns, self._axes = params, patterns, axes
        self._shaped = [(name, param) for name, param in params.items() if isinstance(param, Shaped)]
        self._dims = {name: param.axis for name, param in params.items() if isinstance(param, Dim)}
        grouped = {term.factors[0] for name, _ in self._shaped for term in patterns[name] if term.is_group}
        self.groups = [name for name in axes if name in grouped]
        self._ranks_by_arguments = {name: axis.ranks for name, axis in axes.items() if callable(axis.ranks)}
        self._arrange = lru_cache(maxsize=512)(self._find_arrangement)

    def shapes(self, args: Arguments) -> dict[str, Shape]:
        """Of the arguments that have axes. They may be real tensors."""
        shapes = {}
        for name, param in self._shaped:
            if (value := args[name]) is None:
                continue
            if isinstance(param, Tensors):
                shapes.update({member_name(name, at): each.shape for at, each in enumerate(value)})
            elif isinstance(param, Tensor):
                shapes[name] = value.shape
            else:
                shapes[name] = (value,) if isinstance(param, Size) else value
        return shapes

    def bind(self, args: Arguments) -> Binding | None:
        """None where the arguments do not fit the declared axes."""
        shapes = self.shapes(args)
        arrangement = self._arrange(
            tuple([(name, len(shape)) for name, shape in shapes.items()]),
            tuple([args[name] for name in self._dims]),
            tuple([rank(args) for rank in self._ranks_by_arguments.values()]),
        )
        if arrangement is None:
            return None
        sizes = dict(arrangement.fixed)
        stretched: list[Slot] = []
        for name, position, slots in arrangement.steps:
            size = shapes[name][position]
            if size == 1 and name in arrangement.broadcasting:
                stretched += slots
            elif len(slots) == 1:
                if size < 0 or sizes.setdefault(slots[0], size) != size:
                    return None
            elif not _factorise(size, slots, sizes):
                return None
        for slot in stretched:
            sizes.setdefault(slot, 1)
        return Binding(arrangement, sizes)

    def _find_arrangement(
        self, lengths: tuple[tuple[str, int], ...], dims: tuple[int | None, ...], known: tuple[int, ...]
    ) -> Arrangement | None:
        fitting = [
            arrangement
            for ranks in self._candidate_ranks(dict(zip(self._ranks_by_arguments, known)))
            if (arrangement := self._arranged(ranks, lengths)) and self._has_dims(arrangement, dims)
        ]
        return min(fitting, key=self._oddness, default=None)

    def _candidate_ranks(self, known: dict[str, int]) -> Iterator[dict[str, int]]:
        free: dict[str, Sequence[int]] = {}
        for name in self.groups:
            ranks = self._axes[name].ranks
            if callable(ranks):
                free[name] = (known[name],)
            elif not isinstance(ranks, str):
                free[name] = ranks if len(ranks) == 1 else range(MAX_RANK + 1)
        for chosen in itertools.product(*free.values()):
            yield self.with_followers(dict(zip(free, chosen)))

    def with_followers(self, ranks: dict[str, int]) -> dict[str, int]:
        """`ranks`, and those of the groups that share one of them."""
        leaders = {name: self._axes[name].ranks for name in self.groups}
        return ranks | {name: ranks[leader] for name, leader in leaders.items() if isinstance(leader, str)}

    def _oddness(self, arrangement: Arrangement) -> tuple[int, list[int]]:
        """Of several ways to read the arguments, take the fewest axes, and then the ranks that are declared first."""
        places = []
        for name, rank in arrangement.ranks.items():
            declared = self._axes[name].ranks
            listed = () if isinstance(declared, str) or callable(declared) else declared
            places.append(listed.index(rank) if rank in listed else len(listed))
        return sum(arrangement.ranks.values()), places

    def _arranged(self, ranks: dict[str, int], lengths: tuple[tuple[str, int], ...]) -> Arrangement | None:
        dimensions, broadcasting = {}, set()
        for name, length in lengths:
            parameter, _, member = name.removesuffix("]").partition("[")
            param = self._params[parameter]
            apart = {param.apart: int(member)} if isinstance(param, Tensors) and param.apart else None
            whole = spelled_out(self._patterns[parameter], ranks, apart)
            if isinstance(param, Tensor) and param.broadcasts and length <= len(whole):
                broadcasting.add(name)
            elif length != len(whole):
                return None
            dimensions[name] = whole[len(whole) - length :]
        steps = [(name, at, slots) for name, each in dimensions.items() for at, slots in enumerate(each)]
        steps.sort(key=lambda step: len(step[2]))
        fixed = {(name, 0): fixed_size(axis, ranks) for name, axis in self._axes.items() if isinstance(axis, Fixed)}
        return Arrangement(ranks, dimensions, frozenset(broadcasting), fixed, tuple(steps))

    def _has_dims(self, arrangement: Arrangement, dims: tuple[int | None, ...]) -> bool:
        for axis, dim in zip(self._dims.values(), dims):
            position, rank = position_of(axis, arrangement.dimensions)
            if dim is not None and dim not in (position, position - rank):
                return False
        return True

    def labels(self, binding: Binding) -> dict[Slot, str]:
        """The sizes that can change by themselves, in the declared order, with the names that findings give them."""
        labels = {}
        for name, axis in self._axes.items():
            slots = sorted(slot for slot in binding.sizes if slot[0] == name)
            for slot in () if isinstance(axis, (Fixed, Computed)) else slots:
                labels[slot] = self._label(slot, len(slots), binding.arrangement)
        return labels

    def _label(self, slot: Slot, count: int, arrangement: Arrangement) -> str:
        name, place = slot
        axis, words = self._axes[name], name if name in self._params else name.replace("_", " ")
        if isinstance(axis, Windowed) and name in self.groups and count - place <= len(SPATIAL):
            return f"{axis.prefix} {SPATIAL[place - count]}".strip()
        if name not in self.groups:
            return words if count == 1 else f"{words} {place}"
        if place == count - 1:
            return words
        first = next(iter(arrangement.dimensions.values()))
        return f"dimension {first.index((slot,))}" if (slot,) in first else f"{words} {place}"

    def resized(self, args: Arguments, old: Binding, new: Binding) -> Arguments:
        """`args` with the new sizes. A dimension that was broadcast stays so, and indices stay within their axis."""
        changes: dict[str, Any] = {}
        for name, before in self.shapes(args).items():
            parameter, _, member = name.removesuffix("]").partition("[")
            param, dimensions = self._params[parameter], old.arrangement.dimensions[name]
            shape = tuple(
                size if size != old.size(slots) else new.size(slots) for size, slots in zip(before, dimensions)
            )
            if isinstance(param, (Size, Sizes)):
                changes[name] = shape[0] if isinstance(param, Size) else shape
                continue
            changes[name] = reshaped(args[parameter][int(member)] if member else args[name], shape)
            if isinstance(param, Index):
                changes[name] = _within(changes[name], new.sizes[param.into, 0])
        return with_tensors(args, changes)

    def without(self, args: Arguments, binding: Binding, slot: Slot) -> Arguments:
        """`args` without this dimension. A tensor that had it becomes contiguous, since a layout goes with a rank."""
        changes: dict[str, Any] = {}
        remaining = {}
        for name, shape in self.shapes(args).items():
            dimensions = binding.arrangement.dimensions[name]
            remaining[name] = tuple(slots for slots in dimensions if slots != (slot,))
            shorter = tuple(size for size, slots in zip(shape, dimensions) if slots != (slot,))
            if shorter != tuple(shape):
                tensor = tensors_among(args).get(name)
                changes[name] = TensorSpec(tensor.dtype, shorter, fill=tensor.fill) if tensor else shorter
        for name, axis in self._dims.items():
            if args[name] is not None:
                position, rank = position_of(axis, remaining)
                changes[name] = position if args[name] >= 0 else position - rank
        return with_tensors(args, changes)


def fixed_size(axis: Fixed, ranks: dict[str, int]) -> int:
    return axis.size(ranks) if callable(axis.size) else axis.size


def position_of(axis: str, dimensions: Mapping[str, Dimensions]) -> tuple[int, int]:
    """The axis's position in the first tensor that has it, and that tensor's rank."""
    for each in dimensions.values():
        if ((axis, 0),) in each:
            return each.index(((axis, 0),)), len(each)
    return MAX_RANK, 0


def _factorise(size: int, slots: tuple[Slot, ...], sizes: dict[Slot, int]) -> bool:
    """Checks a product, or finds the one factor of it that is still unknown."""
    unknown = [slot for slot in slots if slot not in sizes]
    known = math.prod([sizes[slot] for slot in slots if slot in sizes])
    if not unknown:
        return size == known
    if len(unknown) > 1 or known == 0 or size % known:
        return False
    sizes[unknown[0]] = size // known
    return True


def reshaped(tensor: TensorSpec, shape: Shape) -> TensorSpec:
    """Explicit strides keep their order and gaps."""
    if shape == tensor.shape:
        return tensor
    return replace(tensor, shape=shape, strides=tensor.strides and restride(tensor.shape, tensor.strides, shape))


def _within(indices: TensorSpec, size: int) -> TensorSpec:
    if indices.fill is None or indices.fill.kind not in ("ints", "values"):
        return indices
    return replace(indices, fill=Fill(indices.fill.kind, tuple(min(each, size - 1) for each in indices.fill.args)))
