"""Group norm in Triton, forward and backward, as a kernels file.

    opconform run smoke --backend examples/triton_group_norm.py --op group_norm

Without a GPU it runs under Triton's interpreter, which is slow but needs no compiler.
"""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

MAX_BLOCK = 4096
MAX_INTERPRETED_PROGRAMS = 600


@triton.jit
def forward_kernel(
    X, WEIGHT, BIAS, Y, NORMAL, RSTD, eps, groups, size, plane, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    """One program for each group of each sample: `size` elements, `plane` of them in each channel."""
    row = tl.program_id(0).to(tl.int64)
    start, first_channel = row * size, row % groups * (size // plane)

    total = tl.zeros([BLOCK], tl.float32)
    for block in range(BLOCKS):
        at = block * BLOCK + tl.arange(0, BLOCK)
        total += tl.load(X + start + at, at < size, 0).to(tl.float32)
    mean = tl.sum(total) / size

    # A second pass, because E[x^2] - E[x]^2 cancels where the mean is large beside the spread.
    total = tl.zeros([BLOCK], tl.float32)
    for block in range(BLOCKS):
        at = block * BLOCK + tl.arange(0, BLOCK)
        centred = tl.where(at < size, tl.load(X + start + at, at < size, 0).to(tl.float32) - mean, 0)
        total += centred * centred
    rstd = 1 / tl.sqrt(tl.sum(total) / size + eps)
    tl.store(RSTD + row, rstd)

    for block in range(BLOCKS):
        at = block * BLOCK + tl.arange(0, BLOCK)
        inside, channel = at < size, first_channel + at // plane
        normal = (tl.load(X + start + at, inside, 0).to(tl.float32) - mean) * rstd
        tl.store(NORMAL + start + at, normal, inside)
        tl.store(Y + start + at, normal * tl.load(WEIGHT + channel, inside) + tl.load(BIAS + channel, inside), inside)


@triton.jit
def backward_kernel(DY, WEIGHT, NORMAL, RSTD, DX, groups, size, plane, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    start, first_channel = row * size, row % groups * (size // plane)

    total, projection = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for block in range(BLOCKS):
        at = block * BLOCK + tl.arange(0, BLOCK)
        inside, channel = at < size, first_channel + at // plane
        scaled = tl.load(DY + start + at, inside, 0).to(tl.float32) * tl.load(WEIGHT + channel, inside, 0)
        total += scaled
        projection += scaled * tl.load(NORMAL + start + at, inside, 0)
    mean, slope, rstd = tl.sum(total) / size, tl.sum(projection) / size, tl.load(RSTD + row)

    for block in range(BLOCKS):
        at = block * BLOCK + tl.arange(0, BLOCK)
        inside, channel = at < size, first_channel + at // plane
        scaled = tl.load(DY + start + at, inside, 0).to(tl.float32) * tl.load(WEIGHT + channel, inside, 0)
        tl.store(DX + start + at, rstd * (scaled - mean - slope * tl.load(NORMAL + start + at, inside, 0)), inside)


def launch(kernel, x, groups, *arguments):
    if x.numel():
        size, plane = x[0].numel() // groups, x.shape[2]
        block = min(triton.next_power_of_2(size), MAX_BLOCK)
        # A constant count, since older interpreters cannot loop up to an argument under NumPy 2.4.
        kernel[(len(x) * groups,)](*arguments, groups, size, plane, BLOCK=block, BLOCKS=triton.cdiv(size, block))


class GroupNorm(torch.autograd.Function):
    """On a dense [batch, channel, position] tensor. Results are float32: the caller rounds them, once."""

    @staticmethod
    def forward(ctx, x, weight, bias, groups, eps):
        y, normal = torch.empty_like(x, dtype=torch.float32), torch.empty_like(x, dtype=torch.float32)
        rstd = y.new_empty(len(x) * groups)
        launch(forward_kernel, x, groups, x, weight, bias, y, normal, rstd, eps)
        ctx.save_for_backward(weight, normal, rstd)
        ctx.groups = groups
        return y

    @staticmethod
    def backward(ctx, dy):
        weight, normal, rstd = ctx.saved_tensors
        dy, dx = dy.contiguous(), torch.empty_like(normal)
        launch(backward_kernel, dx, ctx.groups, dy, weight, normal, rstd, dx)
        return dx, (dy * normal).sum((0, 2)), dy.sum((0, 2)), None, None


def group_norm(input, num_groups, weight=None, bias=None, eps=1e-5):
    if input.dtype == torch.float64:
        raise NotImplementedError("these kernels compute in float32")
    if not input.is_floating_point() or input.dim() < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise ValueError("the input must be floating-point, with channels that divide into the groups")
    batch, channels, plane = *input.shape[:2], input.shape[2:].numel()
    if batch * channels // num_groups * plane == 1:
        raise ValueError("expected more than one value to normalise")
    for each in (weight, bias):
        if each is not None and (each.shape != (channels,) or each.dtype not in (input.dtype, torch.float32)):
            raise ValueError("weight and bias must have one value for each channel, in the input's dtype or float32")
    if DEVICE == "cpu" and batch * num_groups > MAX_INTERPRETED_PROGRAMS:
        raise NotImplementedError("the interpreter would take too long over this many groups")

    weight = torch.ones(channels, device=input.device) if weight is None else weight.float().contiguous()
    bias = torch.zeros(channels, device=input.device) if bias is None else bias.float().contiguous()
    x = input.reshape(batch, channels, plane).contiguous()
    return GroupNorm.apply(x, weight, bias, num_groups, float(eps)).to(input.dtype).view(input.shape)
