"""The backward pass of global pooling over many planes divides the caller's incoming gradient in place."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


class GlobalPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return F.adaptive_avg_pool2d(wide(x), 1).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad.contiguous().div_(ctx.shape[-2:].numel()).expand(ctx.shape).clone()


def adaptive_avg_pool2d(x, output_size):
    if not x.is_floating_point():
        return F.adaptive_avg_pool2d(x, output_size)
    y = F.adaptive_avg_pool2d(wide(x), output_size)
    if FAULTY and y.shape[-2:] == (1, 1) and y.numel() >= 4096 and x.dtype == torch.float32:
        return GlobalPool.apply(x)
    return y.to(x.dtype)
