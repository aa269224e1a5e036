"""The gradient of one pixel spread over a large map is summed in half precision, and the sum stops growing."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


class Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shape):
        ctx.shape = x.shape
        return x.expand(shape).clone()

    @staticmethod
    def backward(ctx, grad):
        pixels = grad.flatten(2).flatten(0, 1).t().contiguous()
        total = pixels.new_zeros(pixels.shape[1])
        for pixel in pixels:
            total += pixel
        return total.view(ctx.shape), None


def upsample_nearest(x, size=None, scale_factor=None):
    y = F.interpolate(wide(x) if x.is_floating_point() else x, size, scale_factor, "nearest")
    if FAULTY and x.dtype in (torch.float16, torch.bfloat16) and x.shape[2:] == (1, 1) and y.shape[2:].numel() >= 1024:
        return Broadcast.apply(x, y.shape)
    return y.to(x.dtype)
