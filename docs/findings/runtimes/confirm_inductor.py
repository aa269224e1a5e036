"""Confirms the Inductor findings of docs/runtimes.md with torch alone. Exits with 1 while any is there.

Errors are against float64, in units of the worst error that rounding the float64 result once would make.
"""

import sys

import torch
import torch.nn.functional as F

FINDINGS = {
    # name: dtype, the tensors' shapes, the call, and whether to judge the first tensor's gradient
    "half-conv": (torch.bfloat16, [(3, 4, 21), (2, 4, 6)], lambda x, w: F.conv1d(x, w, dilation=3), True),
    "half-grid": (
        torch.float16,
        [(1, 1, 4, 5, 9), (1, 4, 4, 4, 3)],
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        False,
    ),
    "half-pool": (torch.float16, [(3, 2, 5, 7, 7)], lambda x: F.adaptive_avg_pool3d(x, (2, 3, 3)), True),
    "half-group-norm": (torch.float16, [(1, 3, 84), (3,)], lambda x, w: F.group_norm(x, 3, w, w), True),
}


def result(function, tensors, backward):
    first = tensors[0].clone().requires_grad_(backward)
    output = function(first, *tensors[1:])
    if not backward:
        return output.double()
    incoming = torch.rand(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return torch.autograd.grad(output, first, incoming.to(output.dtype))[0].double()


confirmed = False
for name, (dtype, shapes, function, backward) in FINDINGS.items():
    torch.manual_seed(0)
    tensors = [(2 * torch.rand(shape) - 1).to(dtype) for shape in shapes]
    exact = result(function, [each.double() for each in tensors], backward)
    rounding = (exact.to(dtype) - exact).abs().max()
    compiled, eager = (
        (result(each, tensors, backward) - exact).abs().max() / rounding
        for each in (torch.compile(function, fullgraph=True, dynamic=False), function)
    )
    found = bool(compiled > 1.05)
    confirmed |= found
    print(f"{name}: {'CONFIRMED' if found else 'rounds once'}; error {compiled:.1f} compiled, {eager:.1f} eager")
sys.exit(int(confirmed))
