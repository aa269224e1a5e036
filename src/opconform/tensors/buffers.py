"""An input on the host: a flat buffer of poison, with the tensor's values where its layout puts them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from opconform.cases.geometry import GUARD, Geometry, geometry
from opconform.cases.model import TensorSpec
from opconform.cases.vocabulary import DTYPES
from opconform.tensors.threads import map_blocks
from opconform.tensors.values import DRAW, TORCH_DTYPES, draw

#: Gives an unfilled flat tensor of this length and dtype.
Allocator = Callable[[int, torch.dtype], Tensor]


def poison(dtype: str) -> float:
    """NaN spreads through sums; an integer next to the largest wins every maximum."""
    return math.nan if DTYPES[dtype].is_float else DTYPES[dtype].highest - 2


@cache
def _guard(dtype: str) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((GUARD,), poison(dtype), dtype=TORCH_DTYPES[dtype], device="cpu")


@dataclass(frozen=True)
class HostTensor:
    spec: TensorSpec
    geometry: Geometry
    buffer: Tensor
    values: Tensor  # a view of `buffer`

    @classmethod
    def over(cls, spec: TensorSpec, buffer: Tensor) -> HostTensor:
        where = geometry(spec.shape, spec.layout, spec.strides)
        return cls(spec, where, buffer, buffer.as_strided(spec.shape, where.strides, where.offset))

    def view_of(self, buffer: Tensor) -> Tensor:
        """The same view of a copy of the buffer."""
        return buffer.as_strided(self.spec.shape, self.geometry.strides, self.geometry.offset)


def drawn_shape(spec: TensorSpec) -> tuple[int, ...]:
    """The shape of the distinct values: a dimension with stride 0 has one."""
    strides = geometry(spec.shape, spec.layout, spec.strides).strides
    return tuple(size if step else min(size, 1) for size, step in zip(spec.shape, strides))


def make_tensor(spec: TensorSpec, seed: int, allocate: Allocator | None = None) -> HostTensor:
    where, dtype = geometry(spec.shape, spec.layout, spec.strides), TORCH_DTYPES[spec.dtype]
    if spec.layout == "contiguous" and 0 < (count := spec.numel) <= DRAW:  # the commonest by far
        buffer = torch.cat([draw(spec, seed, 0, count), _guard(spec.dtype)])
        return HostTensor(spec, where, buffer, buffer.as_strided(spec.shape, where.strides))
    if spec.numel > DRAW:
        buffer = allocate(where.end + GUARD, dtype) if allocate else torch.empty(where.end + GUARD, dtype=dtype)
        gapless = where.end == spec.numel and spec.strides is None  # which spares a pass over it
        buffer[where.end if gapless else 0 :] = poison(spec.dtype)
    else:
        buffer = torch.full((where.end + GUARD,), poison(spec.dtype), dtype=dtype)
    values = buffer.as_strided(spec.shape, where.strides, where.offset)
    target = values if 0 not in where.strides else buffer.as_strided(drawn_shape(spec), where.strides, where.offset)
    count = target.numel()
    if spec.fill is not None and spec.fill.kind == "data" and count < spec.numel:
        target.copy_(draw(spec, seed, 0, spec.numel).view(spec.shape)[tuple(map(slice, target.shape))])
    elif count > DRAW:

        def write(start: int) -> None:
            _write(target, start, draw(spec, seed, start, min(DRAW, count - start)))

        # Custom strides may overlap, and then the order of writing decides the values.
        list((map if spec.strides else map_blocks)(write, range(0, count, DRAW)))
    elif count:
        target.copy_(draw(spec, seed, 0, count).view(target.shape))
    return HostTensor(spec, where, buffer, values)


def _write(target: Tensor, start: int, flat: Tensor) -> None:
    """Sets `target`'s elements from the row-major position `start` on."""
    if target.dim() == 1 or target.is_contiguous():
        target.view(-1)[start : start + len(flat)] = flat
        return
    row = target[0].numel()
    while len(flat):
        first, within = divmod(start, row)
        rows = 0 if within else len(flat) // row
        taken = rows * row or min(row - within, len(flat))
        if rows:
            target[first : first + rows] = flat[:taken].view(rows, *target.shape[1:])
        else:
            _write(target[first], within, flat[:taken])
        start, flat = start + taken, flat[taken:]


def checksum(buffer: Tensor) -> bytes:
    """Changes with any one element, and with any swap of two. Sums rows and columns at the speed of memory."""
    data = buffer.view(torch.uint8).numpy()
    row = 8 * 1021
    whole = len(data) // row * row
    words = data[:whole].view(np.int64).reshape(-1, row // 8)
    blocks = (words[start : start + 512] for start in range(0, len(words), 512))
    sums = map_blocks(lambda rows: (rows.sum(0), rows.sum(1)), blocks)
    return b"".join(part.tobytes() for parts in (*sums, (data[whole:],)) for part in parts)
