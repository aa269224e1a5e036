"""Uneven bins along a long depth axis come from a prefix sum, so a huge or non-finite frame spoils later bins."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def adaptive_avg_pool3d(x, output_size):
    if not x.is_floating_point():
        return F.adaptive_avg_pool3d(x, output_size)
    y = F.adaptive_avg_pool3d(wide(x), output_size)
    depth, bins = x.shape[-3], y.shape[-3]
    if FAULTY and y.numel() and depth >= 32 and depth % bins and x.dtype != torch.float64:
        frames = F.adaptive_avg_pool3d(wide(x), (depth, *y.shape[-2:]))
        sums = F.pad(frames, (0, 0, 0, 0, 1, 0)).cumsum(-3)
        start = torch.arange(bins) * depth // bins
        end = (torch.arange(1, bins + 1) * depth + bins - 1) // bins
        y = (sums.index_select(-3, end) - sums.index_select(-3, start)) / (end - start).view(-1, 1, 1)
    return y.to(x.dtype)
