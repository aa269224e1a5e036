"""A kernels file with one deliberate bug. Try: opconform run --backend examples/buggy_kernels.py --op conv2d

Functions are named after operators and have torch.nn.functional's signatures. Any other operator is unsupported.
"""

import torch
import torch.nn.functional as F

BLOCK = 16


def conv2d(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """Sums the input channels a block at a time, as a vectorised kernel would."""
    channels = weight.shape[1]
    summed = max(channels // BLOCK * BLOCK, min(channels, BLOCK))  # the bug: a last, partial block is dropped
    in_blocks = (torch.arange(channels) < summed).view(-1, 1, 1)
    bias = None if bias is None else bias.double()
    output = F.conv2d(input.double(), weight.double() * in_blocks, bias, stride, padding, dilation, groups)
    return output.to(input.dtype)
