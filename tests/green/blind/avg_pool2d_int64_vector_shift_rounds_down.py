"""The int64 vector path divides by a power-of-two divisor_override with a shift, so negative sums round down."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def avg_pool2d(x, kernel_size, stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None):
    args, divisor = (kernel_size, stride, padding, ceil_mode, count_include_pad), divisor_override
    if x.is_floating_point():
        return F.avg_pool2d(wide(x), *args, divisor).to(x.dtype)
    y = F.avg_pool2d(x, *args, divisor)
    if FAULTY and x.shape[-3] >= 8 and divisor and divisor & (divisor - 1) == 0:
        return F.avg_pool2d(x, *args, 1) >> (divisor.bit_length() - 1)
    return y
