"""The vector path compares int32 values as float32, so among close values above 2^24 it picks the wrong one."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def max_pool3d(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    args = (kernel_size, stride, padding, dilation)
    y, indices = F.max_pool3d(wide(x) if x.is_floating_point() else x, *args, ceil_mode=ceil_mode, return_indices=True)
    if FAULTY and x.dtype == torch.int32 and x.shape[-4] >= 8 and y.numel():
        indices = F.max_pool3d(x.float().contiguous(), *args, ceil_mode=ceil_mode, return_indices=True)[1]
        y = x.flatten(-3).gather(-1, indices.flatten(-3)).view(indices.shape)
    return (y.to(x.dtype), indices) if return_indices else y.to(x.dtype)
