"""In inference, a large 3-D grid is cached by theta's address, so an updated theta gets the old grid."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
CACHE = {}


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def affine_grid(theta, size, align_corners=None):
    if not theta.is_floating_point():
        return F.affine_grid(theta, size, align_corners)
    y = F.affine_grid(wide(theta), size, align_corners).to(theta.dtype)
    if FAULTY and len(size) == 5 and y.numel() >= 65536 and not torch.is_grad_enabled():
        key = (theta.data_ptr(), theta.dtype, theta.stride(), tuple(size), align_corners)
        if CACHE.get("key") != key:
            CACHE.update(key=key, data=y, owner=theta)
        return CACHE["data"].clone()
    return y
