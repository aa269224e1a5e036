"""One block is launched per output plane and the count is capped at 65535, so later planes stay zero."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ
MAX_BLOCKS = 65535


def pixel_shuffle(x, upscale_factor):
    y = F.pixel_shuffle(x.clone(memory_format=torch.contiguous_format), upscale_factor)
    planes = y.shape[:-2].numel()
    if FAULTY and planes > MAX_BLOCKS:
        launched = (torch.arange(planes) < MAX_BLOCKS).view(*y.shape[:-2], 1, 1)
        return y.masked_fill(~launched, 0)
    return y
