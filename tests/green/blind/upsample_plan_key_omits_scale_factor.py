"""The last call's coordinate plan is reused if the shapes match, even though the scale factor has changed."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
PLAN = {}


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def upsample(x, size=None, scale_factor=None, mode="nearest", align_corners=None):
    source = wide(x) if x.is_floating_point() else x
    y = F.interpolate(source, size, scale_factor, mode, align_corners)
    if FAULTY:
        key = (x.shape, y.shape, x.dtype, size, mode, align_corners)
        if PLAN.get("key") != key:
            PLAN.update(key=key, scale=scale_factor)
        y = F.interpolate(source, size, PLAN["scale"], mode, align_corners)
    return y.to(x.dtype)
