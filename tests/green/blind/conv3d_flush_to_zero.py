"""The backend turns flush-to-zero on when it loads, so subnormal inputs and results become zero."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
if FAULTY:
    torch.set_flush_denormal(True)


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def conv3d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if not x.is_floating_point() or any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        return F.conv3d(x, weight, bias, stride, padding, dilation, groups)
    return F.conv3d(wide(x), wide(weight), wide(bias), stride, padding, dilation, groups).to(x.dtype)
