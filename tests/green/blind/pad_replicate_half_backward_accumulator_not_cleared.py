"""The wide accumulator of large half-precision replicate gradients is not cleared when the same call comes again."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
WORKSPACE = {}


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def accumulate(grad, key):
    if WORKSPACE.get("key") != key:
        WORKSPACE.update(key=key, data=torch.zeros_like(grad))
    return WORKSPACE["data"].add_(grad).clone()


def pad(x, pad, mode="constant", value=None):
    if not x.is_floating_point():
        return F.pad(x, pad, mode, value)
    if mode == "constant":
        return F.pad(x.clone(memory_format=torch.contiguous_format), pad, mode, value)
    source = wide(x)
    if FAULTY and mode == "replicate" and x.element_size() == 2 and x.numel() >= 65536 and source.requires_grad:
        source.register_hook(lambda grad: accumulate(grad, (x.shape, x.dtype, tuple(pad))))
    return F.pad(source, pad, mode, value).to(x.dtype)
