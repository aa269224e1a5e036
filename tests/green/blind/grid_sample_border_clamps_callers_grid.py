"""With border padding and aligned corners, a large grid is clamped in place instead of in a copy."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=None):
    if not x.is_floating_point() or grid.dtype != x.dtype:
        return F.grid_sample(x, grid, mode, padding_mode, align_corners)
    y = F.grid_sample(wide(x), wide(grid), mode, padding_mode, align_corners)
    if FAULTY and padding_mode == "border" and align_corners and grid.numel() >= 16384:
        grid.detach().contiguous().clamp_(-1, 1)
    return y.to(x.dtype)
