"""Long int8 fills multiply a sign-extended value by 0x01010101, so three of four negative bytes are wrong."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def constant_pad_nd(x, pad, value=0):
    y = F.pad(x.clone(memory_format=torch.contiguous_format), pad, "constant", value)
    if FAULTY and x.dtype == torch.int8 and len(pad) and pad[1] >= 16 and y.shape[-1] >= pad[1]:
        word = (int(value) * 0x01010101) & 0xFFFFFFFF
        lanes = torch.tensor(list(word.to_bytes(4, "little")), dtype=torch.uint8).view(torch.int8)
        words = pad[1] // 4
        y[..., -4 * words :] = lanes.repeat(words)
    return y
