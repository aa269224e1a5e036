"""An operator of your own, and a kernel for it: convolution, bias and ReLU in one.

opconform run examples/fused_conv_relu.cases --backend examples/fused_conv_relu.py
"""

import torch
import torch.nn.functional as F

import opconform


def conv_bias(input, weight, bias=None, stride=1, padding=0):
    return F.conv2d(input, weight, bias, stride, padding)


# The ReLU is named, and not written into the reference, so that opconform knows where its kink is.
opconform.register_operator(
    "conv_bias_relu", conv_bias, opconform.SumOfTerms(lambda weight: weight[0].numel() + 1), activation="relu"
)


def conv_bias_relu(input, weight, bias=None, stride=1, padding=0):
    """The kernel under test: one matrix product in float32 or better, then the bias, the ReLU and one rounding."""
    wide = torch.promote_types(input.dtype, torch.float32)
    (step_y, step_x), (pad_y, pad_x) = ((each, each) if isinstance(each, int) else each for each in (stride, padding))
    padded = F.pad(input.to(wide), (pad_x, pad_x, pad_y, pad_y))
    windows = padded.unfold(2, weight.shape[2], step_y).unfold(3, weight.shape[3], step_x)
    sums = torch.einsum("ncyxhw,ochw->noyx", windows, weight.to(wide))
    if bias is not None:
        sums = sums + bias.to(wide).view(-1, 1, 1)
    return sums.relu().to(input.dtype)
