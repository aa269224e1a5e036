"""In inference, the widened copy of a half weight of 1024 channels or more is cached by address and goes stale."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
CACHE = {}


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def widened(weight):
    key = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
    if CACHE.get("key") != key:
        CACHE.update(key=key, data=wide(weight), owner=weight)
    return CACHE["data"]


def group_norm(x, num_groups, weight=None, bias=None, eps=1e-5):
    dtypes = {t.dtype for t in (weight, bias) if t is not None}
    mixed = x.element_size() == 2 and dtypes == {torch.float32}
    if not x.is_floating_point() or not (mixed or dtypes <= {x.dtype}):
        return F.group_norm(x, num_groups, weight, bias, eps)
    large_half = weight is not None and weight.element_size() == 2 and weight.numel() >= 1024
    scale = widened(weight) if FAULTY and large_half and not torch.is_grad_enabled() else wide(weight)
    return F.group_norm(wide(x), num_groups, scale, wide(bias), eps).to(x.dtype)
