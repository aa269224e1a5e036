"""How far a NaN or an infinity may spread, in kernels that multiply it by a weight of zero."""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch import Tensor

#: The widest tile or FFT block along a row, in inputs or outputs, whichever is more.
TILE = 256


def in_planes(marks: Tensor, axes: int, rank: int) -> Tensor:
    """For an output of this rank: whether the input holds a mark under the same first `axes` indices."""
    planes = marks.reshape(*marks.shape[:axes], -1).any(-1)
    return planes.reshape(*planes.shape, *[1] * (rank - axes))


def in_tiles(marks: Tensor, spoilt: Tensor, axes: int, window: int = 0) -> Tensor:
    """Columns within a tile of a mark, and whole rows, as one FFT or dense matrix spoils them.

    That leaves out state carried along a row, which spoils all that follows a mark and nothing before it.
    """
    size, out = marks.shape[-1], spoilt.shape[-1]
    columns = marks.reshape(math.prod(marks.shape[:axes]), -1, size).any(1, keepdim=True).float()
    reach = min(math.ceil((TILE + 2 * window) * max(out / size, 1)), out)
    counts = F.pad(F.adaptive_max_pool1d(columns, out).double(), (reach + 1, reach)).cumsum(-1)
    near = counts[..., 2 * reach + 1 :] > counts[..., :out]
    near = near.reshape(*marks.shape[:axes], *[1] * (spoilt.dim() - axes - 1), out)
    return near | (spoilt.all(-1, keepdim=True) & in_planes(marks, axes, spoilt.dim()))
