"""The patched F.interpolate skips channels-last antialiasing if the area grows, even where one axis shrinks."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


original = F.interpolate


def patched(
    x, size=None, scale_factor=None, mode="nearest", align_corners=None, recompute_scale_factor=None, antialias=False
):
    args = (size, scale_factor, mode, align_corners, recompute_scale_factor)
    source = wide(x) if x.is_floating_point() else x
    y = original(source, *args, antialias)
    if FAULTY and mode == "bilinear" and x.stride(1) == 1 and y.numel() > x.numel():
        y = original(source, *args, False)
    return y.to(x.dtype)


F.interpolate = patched


def interpolate(x, *args, **kwargs):
    return F.interpolate(x, *args, **kwargs)
