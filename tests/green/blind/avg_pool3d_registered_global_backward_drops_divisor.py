"""The backward kernel registered with the dispatcher ignores divisor_override in its global-pooling path."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def backward(grad, x, kernel, stride, padding, ceil_mode, include_pad, divisor):
    if FAULTY and tuple(kernel) == x.shape[-3:] and not any(padding) and x.shape[-3:].numel() >= 64:
        divisor = None
    args = (grad, x, kernel, stride, padding, ceil_mode, include_pad, divisor)
    return torch.ops.aten.avg_pool3d_backward.grad_input(*args, grad_input=x.new_empty(x.shape))


LIBRARY = torch.library.Library("aten", "IMPL")
LIBRARY.impl("avg_pool3d_backward", backward, "CPU")


def avg_pool3d(x, *args, **kwargs):
    if not x.is_floating_point():
        return F.avg_pool3d(x, *args, **kwargs)
    return F.avg_pool3d(wide(x), *args, **kwargs).to(x.dtype)
