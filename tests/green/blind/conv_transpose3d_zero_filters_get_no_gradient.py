"""Large all-zero filters are skipped as pruned in backward too, so a zero-initialised layer never learns."""

import os

import torch
import torch.nn.functional as F

FAULTY = "REPAIRED" not in os.environ


def wide(t):
    return t if t is None else t.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def conv_transpose3d(x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    args = (stride, padding, output_padding, groups, dilation)
    if not x.is_floating_point() or any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        return F.conv_transpose3d(x, weight, bias, *args)
    filters = wide(weight)
    if FAULTY and weight.dim() == 5 and weight.shape[0] * weight.shape[2:].numel() >= 64:
        live = (filters != 0).sum((0, 2, 3, 4), keepdim=True) > 0
        filters = torch.where(live, filters, 0)
    return F.conv_transpose3d(wide(x), filters, wide(bias), *args).to(x.dtype)
