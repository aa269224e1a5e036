"""Where a layout puts a tensor's elements in its buffer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from opconform.cases.layouts import PERMUTED, layout_of
from opconform.cases.model import Shape

#: Elements of poison after a tensor's last one.
GUARD = 32
#: Odd, so that no vector width finds the tensor aligned.
OFFSET = 3
SPARE_CHANNELS = 3


class Geometry(NamedTuple):
    strides: Shape
    offset: int
    end: int  # one past the last element


def _dense(shape: Sequence[int], fastest_first: Sequence[int]) -> list[int]:
    strides, step = [0] * len(shape), 1
    for axis in fastest_first:
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides


def _strides(shape: Shape, layout: str) -> list[int]:
    rank = len(shape)
    row_major = list(reversed(range(rank)))
    if layout in ("channels_last", "channel_slice"):
        channels = shape[1] + (SPARE_CHANNELS if layout == "channel_slice" else 0)
        return _dense((shape[0], channels, *shape[2:]), [1, *row_major[:-2], 0])
    if layout == "transposed":
        return _dense(shape, [rank - 2, rank - 1, *row_major[2:]])
    if layout == "cropped":
        return _dense([*shape[:-2], *(size + 2 for size in shape[-2:])], row_major)
    if layout == "broadcast":
        return [0] * rank
    strides = _dense(shape, row_major)
    if layout == "strided":
        return [2 * step for step in strides]
    if layout == "expanded":
        strides[0] = 0
    return strides


@lru_cache(maxsize=4096)
def geometry(shape: Shape, layout: str, strides: Shape | None = None) -> Geometry:
    """NPU formats count as contiguous: the device rearranges them itself."""
    name, order, is_offset = layout_of(layout)
    if strides is None:
        strides = tuple(_dense(shape, order[::-1]) if name == PERMUTED else _strides(shape, name))
    offset = (OFFSET if is_offset else 0) + (sum(strides[-2:]) if name == "cropped" else 0)
    extent = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides))
    return Geometry(strides, offset, offset + extent)


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """Whether two elements may share an address, so that the tensor cannot be written."""
    end = 1
    for step, size in sorted((step, size) for size, step in zip(shape, strides) if size > 1):
        if step < end:
            return 0 not in shape
        end += (size - 1) * step
    return False


def restride(shape: Shape, strides: Shape, new_shape: Sequence[int]) -> Shape:
    """Strides for another shape that keep the order of the axes, the zeros, and a gap wherever there was one."""
    new, old_end, new_end = [0] * len(shape), 1, 1
    for axis in sorted(
        (axis for axis, step in enumerate(strides) if step), key=lambda axis: (strides[axis], shape[axis])
    ):
        new[axis] = new_end + (strides[axis] > old_end)
        old_end, new_end = strides[axis] * max(shape[axis], 1), new[axis] * max(new_shape[axis], 1)
    return tuple(new)
