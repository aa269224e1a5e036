"""The input gradient of a strided call uses a large packed weight cached by address, stale after an update."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
PACKED = {}


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def conv1d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if not x.is_floating_point() or any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        return F.conv1d(x, weight, bias, stride, padding, dilation, groups)
    source, args = wide(x), (stride, padding, dilation, groups)
    y = F.conv1d(source, wide(weight), wide(bias), *args)
    if FAULTY and source.requires_grad and weight.numel() >= 65536 and stride not in (1, (1,), [1]):
        key = (weight.data_ptr(), weight.shape, weight.dtype)
        if PACKED.get("key") != key:
            PACKED.update(key=key, data=wide(weight.detach()), owner=weight)
        packed = PACKED["data"]
        through_input = F.conv1d(source, packed, None, *args)
        y = F.conv1d(source.detach(), wide(weight), wide(bias), *args) + (through_input - through_input.detach())
    return y.to(x.dtype)
