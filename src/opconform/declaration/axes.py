"""Named axes: their kinds, and the patterns in which tensors list them.

A pattern such as "batch (groups width) *space" has a term for each dimension. `*space` stands for a group of any number
of dimensions, and `(groups width)` for one dimension whose size is a product, outermost factor first.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opconform.cases.model import Arguments, Shape

SPATIAL = ("depth", "height", "width")

_TERM = re.compile(r"\s*(?:\*(\w+)|\(([\w ]+)\)|(\w+))")


class Term(NamedTuple):
    factors: tuple[str, ...]
    is_group: bool = False


def parse_pattern(pattern: str) -> tuple[Term, ...]:
    """Raises `ValueError`."""
    if not isinstance(pattern, str) or _TERM.sub("", pattern).strip():
        raise ValueError(f'its axes must be text such as "batch *space", not {pattern!r}')
    terms = tuple(
        Term((group,), True) if group else Term(tuple((product or name).split()))
        for group, product, name in _TERM.findall(pattern)
    )
    for name in (name for term in terms for name in term.factors if not name.isidentifier()):
        raise ValueError(f"{name} is no name for an axis; for a size that never changes, declare Fixed({name})")
    return terms


@dataclass(frozen=True)
class Axis:
    """An axis, or a group of them.

    For a group, `ranks` are the numbers of dimensions that suites try, the commonest first. A group with only one must
    have that many. `ranks` may instead name another group whose rank it shares, or be a function of the arguments.
    `usual` are sizes that real models have.
    """

    ranks: Sequence[int] | str | Callable[[Arguments], int] = (1, 2, 0, 3)
    usual: Sequence[int] = ()


class Independent(Axis):
    """Each position gives its own part of every result, as a batch does. Large calls are cut along such axes."""


class Reduced(Axis):
    """A result at one position depends on many positions, as along a sum or a softmax."""


@dataclass(frozen=True)
class Windowed(Axis):
    """The depth, height and width of an image. Findings call them so, after the `prefix`."""

    prefix: str = ""


class Fixed(Axis):
    """Its size never changes, like the 4 of a bounding box. It may be a function of the ranks of the groups."""

    def __init__(self, size: int | Callable[[dict[str, int]], int]) -> None:
        super().__init__()
        object.__setattr__(self, "size", size)

    size: int | Callable[[dict[str, int]], int]


class Computed(Axis):
    """An axis or a group that only results have. `sizes(args, axes)` gives it from the sizes of the other axes.

    It returns a number for an axis, a tuple for a group, and None where the arguments do not fit together.
    """

    def __init__(self, sizes: Callable[[Arguments, dict[str, Shape]], int | Sequence[int] | None]) -> None:
        super().__init__()
        object.__setattr__(self, "sizes", sizes)

    sizes: Callable[[Arguments, dict[str, Shape]], int | Sequence[int] | None]


def axis_names(total: int, spatial: int) -> list[str]:
    """For an image of rank `total` whose last axes are spatial."""
    spatial = max(min(spatial, 3, total), 0)
    leading = ["batch", "channels"][max(2 - total + spatial, 0) :]
    outer = [f"dimension {axis}" for axis in range(total - spatial - len(leading))]
    return [*outer, *leading, *SPATIAL[3 - spatial :]]


def window_count(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool = False) -> int:
    """How many windows fit along one axis. In ceil mode the last one must start before the end padding."""
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    count = (math.ceil(room / stride) if ceil_mode else room // stride) + 1
    return count - 1 if ceil_mode and (count - 1) * stride >= size + padding else count
