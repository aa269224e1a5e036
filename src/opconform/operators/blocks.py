"""Cuts a large call into pieces that can be judged apart."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from opconform.cases.model import Arguments, Shape, with_tensors
from opconform.declaration.axes import Independent
from opconform.declaration.binding import Binding, Dimensions, Slot
from opconform.declaration.operator import Operator
from opconform.declaration.params import Size
from opconform.numerics.evaluation import Operands

#: Input and output elements in a block, so that its float64 copies stay in cache.
BLOCK = 2**20
#: Blocks may be this many times larger, if that spares summing a gradient over them.
ROOMY = 8

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Block:
    """A piece of a call that is itself a call. A tensor that is not named is taken whole."""

    #: The piece of each tensor argument, and of its gradient.
    inputs: dict[str, Region] = field(default_factory=dict)
    #: The piece of each result, and of its incoming gradient.
    results: dict[str, Region] = field(default_factory=dict)
    #: Rewrites the arguments, once they are cut.
    adjust: Callable[[Arguments], Arguments] | None = None
    #: The results and gradients that this block decides. None is all but the `summed` ones.
    judged: tuple[str, ...] | None = None
    #: The gradients of which this block gives only one term, since their tensors lack an axis that was cut.
    summed: tuple[str, ...] = ()


def block_operands(whole: Operands, block: Block) -> Operands:
    """The block as a call of its own."""
    args = with_tensors(whole.args, {name: each[block.inputs.get(name, ())] for name, each in whole.tensors.items()})
    wrt = tuple(name for name in whole.wrt if block.judged is None or name in block.judged)
    incoming = {name: each[block.results.get(name, ())] for name, each in whole.incoming.items()} if wrt else {}
    return replace(whole, args=block.adjust(args) if block.adjust else args, incoming=incoming, wrt=wrt)


def declared_blocks(operator: Operator, operands: Operands, elements: int) -> Iterator[Block]:
    """Cuts along the independent axes. `elements` is how many the inputs and the results hold together."""
    binding = operator.binder.bind(operands.args)
    if binding is None:
        yield Block()
        return
    shapes, results = operator.binder.shapes(operands.args), operator.result_dimensions(operands.args, binding)
    given = binding.arrangement.dimensions
    inner = {slot for each in (*given.values(), *results.values()) for slots in each for slot in slots[1:]}
    slots = [slot for slot in operator.slots_of(binding, Independent) if slot not in inner and binding.sizes[slot] > 1]
    owned = {name: _owned(given[name], shapes[name], binding) for name in shapes}
    in_every_gradient = [slot for slot in slots if all(slot in owned[name] for name in operands.wrt)]
    if binding.size(in_every_gradient) * ROOMY * BLOCK >= elements:
        slots = in_every_gradient
    for tile in cut([binding.sizes[slot] for slot in slots], elements, BLOCK):
        ranges = {slot: part for slot, part in zip(slots, tile) if part.stop - part.start < binding.sizes[slot]}
        regions = {
            name: _region(given[name], {slot: ranges[slot] for slot in owned[name] & ranges.keys()}, binding)
            for name in shapes
        }
        sizes = {}
        for name in filter(operator.is_sizing, shapes):
            cut_sizes = tuple(len(range(size)[part]) for size, part in zip(shapes[name], regions.pop(name)))
            sizes[name] = cut_sizes[0] if isinstance(operator.params[name], Size) else cut_sizes
        yield Block(
            regions,
            {name: _region(dimensions, ranges, binding) for name, dimensions in results.items()},
            partial(dict, **sizes),
            summed=tuple(name for name in operands.wrt if ranges.keys() - owned[name]),
        )


def _owned(dimensions: Dimensions, shape: Shape, binding: Binding) -> set[Slot]:
    """The axes along which a tensor is not broadcast."""
    return {slots[0] for slots, size in zip(dimensions, shape) if size == binding.size(slots)}


def _region(dimensions: Dimensions, ranges: dict[Slot, slice], binding: Binding) -> Region:
    region = []
    for outermost, *others in dimensions:
        if outermost in ranges:
            step = binding.size(others)
            region.append(slice(ranges[outermost].start * step, ranges[outermost].stop * step))
        else:
            region.append(slice(None))
    return tuple(region)


def cut(sizes: Sequence[int], elements: int, target: int) -> Iterator[Region]:
    """Tiles axes of these sizes, which hold `elements` in all, with about `target` to a tile. Outer axes go first."""
    steps, pieces = [], math.ceil(elements / target)
    for size in sizes:
        steps.append(max(size // max(pieces, 1), 1))
        pieces = math.ceil(pieces / max(size, 1))
    ranges = (range(0, max(size, 1), step) for size, step in zip(sizes, steps))
    for starts in itertools.product(*ranges):
        yield tuple(slice(start, min(start + step, size)) for start, step, size in zip(starts, steps, sizes))
