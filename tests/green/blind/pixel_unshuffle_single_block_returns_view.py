"""Permute, reshape and contiguous copy nothing when the image is one block, so the result is a view of the input."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def pixel_unshuffle(x, downscale_factor):
    r = downscale_factor
    y = F.pixel_unshuffle(x.clone(memory_format=torch.contiguous_format), r)
    if FAULTY and r >= 4 and x.numel():
        blocks = x.unflatten(-1, (-1, r)).unflatten(-3, (-1, r))
        return blocks.movedim((-4, -2), (-2, -1)).reshape(y.shape).contiguous()
    return y
