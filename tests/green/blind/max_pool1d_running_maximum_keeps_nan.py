"""The running maximum of long windows is rescanned only when the leaving value equals it, so a NaN never leaves."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def first(value):
    return value if isinstance(value, int) else value[0]


def max_pool1d(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    source = wide(x) if x.is_floating_point() else x
    y = F.max_pool1d(source, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices)
    if return_indices:
        return y[0].to(x.dtype), y[1]
    if FAULTY and x.is_floating_point() and first(kernel_size) >= 32 and first(stride or kernel_size) == 1:
        y = y.masked_fill(y.isnan().cumsum(-1) > 0, float("nan"))
    return y.to(x.dtype)
