"""The message that refuses an empty plane calls C++'s sizes(), so the caller gets an AttributeError."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def adaptive_max_pool2d(x, output_size, return_indices=False):
    if x.dim() in (3, 4) and 0 in x.shape[-2:]:
        shape = x.sizes() if FAULTY else x.size()
        raise RuntimeError(f"adaptive_max_pool2d: expected a non-empty plane, got {shape}")
    y, indices = F.adaptive_max_pool2d(wide(x) if x.is_floating_point() else x, output_size, return_indices=True)
    return (y.to(x.dtype), indices) if return_indices else y.to(x.dtype)
