"""Cuts a large call into pieces that can be judged apart."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from opconform.cases.model import Arguments

#: Input and output elements in a block, so that its float64 copies stay in cache.
BLOCK = 2**20

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Block:
    """A piece of a call that is itself a call."""

    #: The piece of each tensor argument, and of its gradient. A tensor that is not named is taken whole.
    inputs: dict[str, Index] = field(default_factory=dict)
    #: The piece of the output, and of the incoming gradient.
    output: Index = ()
    #: Rewrites the arguments, once they are cut.
    adjust: Callable[[Arguments], Arguments] | None = None
    #: The results that this block decides. None is all of them.
    judged: tuple[str, ...] | None = None


def cut(sizes: Sequence[int], elements: int, target: int = BLOCK) -> Iterator[Index]:
    """Tiles axes of these sizes, which hold `elements` in all, with about `target` to a tile. Outer axes go first."""
    steps, pieces = [], math.ceil(elements / target)
    for size in sizes:
        steps.append(max(size // max(pieces, 1), 1))
        pieces = math.ceil(pieces / max(size, 1))
    ranges = (range(0, max(size, 1), step) for size, step in zip(sizes, steps))
    for starts in itertools.product(*ranges):
        yield tuple(slice(start, min(start + step, size)) for start, step, size in zip(starts, steps, sizes))
