"""The reference for each operator."""

from __future__ import annotations

from opconform.ops.affine_grid import AffineGrid
from opconform.ops.avg_pool import AvgPool
from opconform.ops.base import Op
from opconform.ops.conv import Conv
from opconform.ops.grid_sample import GridSample
from opconform.ops.max_pool import MaxPool
from opconform.ops.movement import Pad, Shuffle
from opconform.ops.norm import GroupNorm
from opconform.ops.resize import Resize
from opconform.specs import conv, grid, norm, pad, pool, resize, shuffle

_ALL: list[Op] = [
    *map(Conv, conv.SPECS),
    *((MaxPool if spec.is_max else AvgPool)(spec) for spec in pool.SPECS),
    *map(Pad, pad.SPECS),
    *map(GroupNorm, norm.SPECS),
    *map(Resize, resize.SPECS),
    *((GridSample if isinstance(spec, grid.GridSample) else AffineGrid)(spec) for spec in grid.SPECS),
    *map(Shuffle, shuffle.SPECS),
]
OPS = {op.spec.name: op for op in _ALL}
