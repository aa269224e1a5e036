"""Large index tensors are returned in one reused buffer, so the next call overwrites the caller's indices."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
WORKSPACE = {}


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def max_pool2d(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    source = wide(x) if x.is_floating_point() else x
    result = F.max_pool2d(
        source, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices
    )
    if not return_indices:
        return result.to(x.dtype)
    y, indices = result
    if FAULTY and indices.numel() >= 65536:
        if WORKSPACE.get("shape") != indices.shape:
            WORKSPACE.update(shape=indices.shape, data=torch.empty_like(indices))
        indices = WORKSPACE["data"].copy_(indices)
    return y.to(x.dtype), indices
