"""Confirms the Inductor findings of docs/runtimes.md with torch alone. Exits with 1 while any is there.

Errors are against float64, in units of the worst error that rounding the float64 result once would make
(at least a millionth of the largest value). Arguments, if any, name the findings to run.
"""

import sys

import torch
import torch.nn.functional as F

FINDINGS = {
    # name: dtype, the tensors' shapes, the call, and whether to judge the first tensor's gradient
    "ceil-gradient": (torch.float32, [(1, 1, 6, 2)], lambda x: F.avg_pool2d(x, (3, 2), None, 1, ceil_mode=True), True),
    "affine-one-pixel": (torch.float32, [(2, 2, 3)], lambda x: F.affine_grid(x, (2, 4, 6, 1), False), True),
    "channels-last-gradient": (torch.float32, [(3, 5, 6, 2, 1)], lambda x: F.adaptive_max_pool3d(x, (3, 1, 1)), True),
    "half-pad": (torch.bfloat16, [(8, 1, 5)], lambda x: F.pad(x, (3, 3, 3, 3), mode="replicate"), True),
    "half-affine": (torch.bfloat16, [(3, 3, 4)], lambda x: F.affine_grid(x, (3, 5, 7, 6, 5), True), True),
    "half-conv": (torch.bfloat16, [(3, 4, 21), (2, 4, 6)], lambda x, w: F.conv1d(x, w, dilation=3), True),
    "half-grid": (
        torch.float16,
        [(1, 1, 4, 5, 9), (1, 4, 4, 4, 3)],
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        False,
    ),
    "half-pool": (torch.float16, [(3, 2, 5, 7, 7)], lambda x: F.adaptive_avg_pool3d(x, (2, 3, 3)), True),
    "half-group-norm": (torch.float16, [(1, 3, 84), (3,)], lambda x, w: F.group_norm(x, 3, w, w), True),
    "half-layer-norm": (torch.float16, [(10, 12), (12,)], lambda x, w: F.layer_norm(x, (12,), w, w), True),
    "mixed-norm-statistics": (torch.bfloat16, [(8, 4, 7), (4,)], lambda x, w: F.group_norm(x, 2, w, w), True),
    "erf-absolute-error": (torch.float32, [(64,)], lambda x: torch.erf(x * 1e-12), False),
    "half-scatter-sums": (torch.bfloat16, [(2, 64)], lambda x: x.index_select(0, torch.arange(99).int() % 2), True),
    "half-scatter-add": (
        torch.float16,
        [(5, 5), (40, 3)],
        lambda x, src: x.scatter_add(0, (torch.arange(120) % 5).view(40, 3), src),
        False,
    ),
    "half-instance-norm": (torch.float16, [(3, 3, 10), (3,)], lambda x, w: F.instance_norm(x, weight=w, eps=0.5), True),
    "in-place-gradient": (torch.float32, [(4,)], torch.Tensor.sin_, True),
    "shuffle-alias": (torch.float32, [(1, 4, 2)], lambda x: F.channel_shuffle(x, 1), False),
}


def result(function, tensors, backward):
    first = tensors[0].clone().requires_grad_(backward)
    output = function(first.clone(), *tensors[1:]) if backward else function(first, *tensors[1:])
    if not backward:
        first.zero_()  # which must not reach the output
        return output.double()
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return torch.autograd.grad(output, first, incoming.to(output.dtype))[0].double()


def error(function, tensors, backward, exact):
    try:
        got = result(function, tensors, backward)
    except Exception as raised:
        print(f"    raises {type(raised).__name__}: {str(raised).strip().splitlines()[0]}")
        return float("inf")
    allowed = (exact.to(tensors[0].dtype) - exact).abs().max().clamp(min=1e-6 * exact.abs().max())
    return float((got - exact).abs().max() / allowed)


torch.set_num_threads(1)  # with more, Inductor leaves scatter_add to the eager kernel
confirmed = False
for name in sys.argv[1:] or FINDINGS:
    dtype, shapes, function, backward = FINDINGS[name]
    torch.manual_seed(0)
    tensors = [(2 * torch.rand(shape) - 1).to(dtype) for shape in shapes]
    if name.startswith("mixed"):  # float32 parameters, and a mean that is worth keeping in float32
        tensors = [tensors[0] + 30, tensors[1].float()]
    exact = result(function, [each.double() for each in tensors], backward)
    if name.startswith("channels-last"):
        tensors = [each.contiguous(memory_format=torch.channels_last_3d) for each in tensors]
    kernels = (torch.compile(function, fullgraph=True, dynamic=False), function)
    compiled, eager = (error(kernel, tensors, backward, exact) for kernel in kernels)
    confirmed |= compiled > 1.05
    print(f"{name}: {'CONFIRMED' if compiled > 1.05 else 'right'}; error {compiled:.3g} compiled, {eager:.3g} eager")
sys.exit(int(confirmed))
