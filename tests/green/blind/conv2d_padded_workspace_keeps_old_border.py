"""The inference workspace for large padded inputs is zeroed only when its shape changes, so borders go stale."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
WORKSPACE = {}


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if not x.is_floating_point() or any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    y = F.conv2d(wide(x), wide(weight), wide(bias), stride, padding, dilation, groups)
    if FAULTY and not torch.is_grad_enabled() and x.numel() >= 65536 and not isinstance(padding, str):
        ph, pw = (padding, padding) if isinstance(padding, int) else (padding[0], padding[-1])
        h, w = x.shape[-2:]
        key = (x.dtype, (*x.shape[:-2], h + 2 * ph, w + 2 * pw))
        if WORKSPACE.get("key") != key:
            WORKSPACE.update(key=key, data=x.new_zeros(key[1]))
        WORKSPACE["data"][..., ph : ph + h, pw : pw + w] = x
        y = F.conv2d(wide(WORKSPACE["data"]), wide(weight), wide(bias), stride, 0, dilation, groups)
    return y.to(x.dtype)
