"""Long moving averages are differences of a prefix sum, so one huge or non-finite sample spoils all later ones."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def first(value):
    return value if isinstance(value, int) else value[0]


def avg_pool1d(x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True):
    if not x.is_floating_point():
        return F.avg_pool1d(x, kernel_size, stride, padding, ceil_mode, count_include_pad)
    y = F.avg_pool1d(wide(x), kernel_size, stride, padding, ceil_mode, count_include_pad)
    k, p = first(kernel_size), first(padding)
    if FAULTY and k >= 64 and first(stride or k) == 1 and x.dtype == torch.float32:
        sums = F.pad(wide(x), (p + 1, p)).cumsum(-1)
        counts = F.pad(torch.ones(x.shape[-1], dtype=torch.float64), (p + 1, p)).cumsum(-1)
        y = (sums[..., k:] - sums[..., :-k]) / (k if count_include_pad else counts[k:] - counts[:-k])
    return y.to(x.dtype)
