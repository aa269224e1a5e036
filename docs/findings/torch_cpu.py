"""Each kind of fault that opconform finds in torch's CPU kernels, shown with plain torch.

    python docs/findings/torch_cpu.py [NAME ...]

Each snippet runs in a process of its own, since some crash.
"""

import runpy
import subprocess
import sys
from pathlib import Path

SNIPPETS = {
    "group-norm-parameter-gradient-crash": """
x = torch.rand(2, 4, 3, 3).contiguous(memory_format=torch.channels_last)
w = torch.ones(4, requires_grad=True)
F.group_norm(x, 2, w).backward(torch.ones_like(x))
""",
    "pointwise-conv-backward-corrupts-heap": """
for _ in range(200):
    x = torch.rand(2, 2, 16, 16, requires_grad=True)
    w = torch.rand(1, 1, 1, 2).permute(0, 3, 1, 2).requires_grad_()
    F.conv2d(x, w, stride=(1, 2)).sum().backward()
""",
    "grouped-conv3d-crash": """
w = torch.rand(4, 2, 2, 1, 1).permute(0, 4, 1, 2, 3)
F.conv3d(torch.rand(1, 2, 1, 1, 2), w, torch.rand(4), stride=3, padding=1, dilation=(1, 1, 3), groups=2)
""",
    "bfloat16-conv3d-crash": """
w = torch.rand(1, 2, 2, 1, 1).bfloat16().permute(0, 4, 1, 2, 3)
for _ in range(200):
    F.conv3d(torch.rand(1, 1, 1, 1, 2).bfloat16(), w, stride=3, padding=1, dilation=(1, 1, 3))
""",
    "bfloat16-conv-gradient-unwritten": """
w = torch.ones(1, 16, 2, dtype=torch.bfloat16, requires_grad=True)
for _ in range(20):
    stale = [torch.full((size,), 7.0) for size in range(8, 4096, 8)]
    del stale
    [gradient] = torch.autograd.grad(F.conv1d(torch.ones(1, 16, 1).bfloat16(), w, stride=2, padding=1).sum(), w)
    if gradient[..., 0].any():
        break
print(gradient[0, :4].tolist(), "expected [0, 1] for each")
""",
    "half-grid-sample-channels-last-offsets": """
x = torch.rand(2, 8, 67, 67).half()
grid = torch.ones(2, 1, 1, 2).half()
for each in (x.contiguous(memory_format=torch.channels_last), x):
    print(F.grid_sample(each, grid, mode="nearest", align_corners=True)[1, :3].flatten(), "expected", x[1, :3, -1, -1])
""",
    "group-norm-channels-last-variance": """
x = torch.randn(1, 4, 5, 5) + 1000
y = F.group_norm(x.contiguous(memory_format=torch.channels_last), 2)
exact = F.group_norm(x.double(), 2)
print("error", (y - exact).abs().max(), "contiguous", (F.group_norm(x, 2) - exact).abs().max())
""",
    "group-norm-bias-without-weight": """
F.group_norm(torch.rand(2, 2), 1, bias=torch.zeros(2, requires_grad=True)).sum().backward()
""",
    "max-pool3d-index-of-minus-infinity": """
x = torch.full((1, 2, 2, 1, 1), -torch.inf)
for each in (x.contiguous(memory_format=torch.channels_last_3d), x):
    print(F.max_pool3d(each, 1, return_indices=True)[1].flatten())
""",
    "max-pool3d-bytes-index-overflow": """
F.max_pool3d(torch.zeros(1, 2, 1, 1, 128, dtype=torch.int8).contiguous(memory_format=torch.channels_last_3d), 1)
""",
    "max-pool3d-unbatched-channels-last": """
F.max_pool3d(torch.rand(2, 2, 2, 2).contiguous(memory_format=torch.channels_last), 1)
""",
    "pixel-shuffle-rank-5-channels-last": """
F.pixel_shuffle(torch.rand(1, 2, 4, 2, 2).contiguous(memory_format=torch.channels_last_3d), 2)
""",
    "uint8-resize-to-one-pixel": """
x = torch.tensor([[[[0, 200]]]], dtype=torch.uint8).mT
print(F.interpolate(x, 1, mode="bilinear"), "expected", F.interpolate(x.float(), 1, mode="bilinear"))
""",
    "half-grid-sample-coordinates": """
x, grid = torch.rand(1, 1, 1, 1000).half(), torch.tensor([[[[0.3003, 0.0]]]]).half()
print(F.grid_sample(x, grid), "expected", F.grid_sample(x.double(), grid.double()))
""",
    "half-sums-overflow": """
x = torch.full((1, 1, 1, 1, 4), 4e4).half()
print(F.adaptive_avg_pool3d(x, (1, 1, 2)).flatten(), "expected 40000")
x, w = torch.tensor([[[6e4], [6e4], [-6e4]]]).half().mT, torch.ones(1, 1, 3).half()
print(F.conv_transpose1d(x, w)[0, 0, 2], F.conv_transpose1d(x.flip(2), w)[0, 0, 2], "expected 60000 twice")
""",
    "half-divisor-overflow": """
x = torch.ones(1, 1, 65520, dtype=torch.half, requires_grad=True)
(1000 * F.avg_pool1d(x, 65520)).sum().backward()
print(x.grad[0, 0, 0], "expected", 1000 / 65520)
""",
    "half-accumulators": """
def gradient(function, *shape):
    x = torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)
    function(x).sum().backward()
    return x.grad.flatten()[0].item()

print("pad", gradient(lambda x: F.pad(x, (0, 999), mode="replicate"), 1, 1, 1), "expected 1000")
print("adaptive average", gradient(lambda x: F.adaptive_avg_pool1d(x, 1000), 1, 1, 1), "expected 1000")
print("adaptive max", gradient(lambda x: F.adaptive_max_pool1d(x, 1000), 1, 1, 1), "expected 1000")
print("max", gradient(lambda x: F.max_pool1d(x, 1000, 1, 500), 1, 1, 499), "expected 500")
print("average", gradient(lambda x: F.avg_pool1d(x, 2000, 1, 1000), 1, 1, 1999), "expected 0.5")
print("conv", gradient(lambda w: F.conv1d(torch.ones(1000, 1, 1).bfloat16(), w, dilation=2), 1, 1, 1), "expected 1000")
""",
    "avg-pool3d-out-written-as-dense": """
buffer = torch.zeros(1, 1, 1, 4)
F.avg_pool3d(torch.ones(1, 1, 1, 2), 1, out=buffer[..., ::2])
print(buffer.flatten().tolist(), "expected [1, 0, 1, 0]")
""",
    "half-layer-norm-statistics": """
x = torch.tensor([[0.5, 0.50390625, 0.50390625]], dtype=torch.bfloat16)
for each in (x.double(), x):
    each.requires_grad_()
    print(torch.autograd.grad(F.layer_norm(each, (3,)), each, each.new_tensor([[1, 2, 4]]))[0].tolist())
weight = torch.ones(2, requires_grad=True)
F.layer_norm(torch.tensor([[0.0, 1]] * 1000).bfloat16(), (2,), weight).sum().backward()
print("float32 weight", weight.grad.tolist(), "expected -1000 and 1000")
""",
    "half-intermediates": """
def error(function, *shape):
    x = torch.rand(shape).half()
    exact = function(x.double())
    return f"{(function(x) - exact).abs().max():.1e}, rounding alone {(exact.half() - exact).abs().max():.1e}"

def norm_gradient(x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(F.group_norm(x + 0, 1), x, x.detach())[0]

print("interpolate", error(lambda x: F.interpolate(x, 30, mode="bicubic"), 1, 1, 20, 20))
print("affine_grid", error(lambda x: F.affine_grid(x, (1, 1, 30, 30)), 1, 2, 3))
print("group norm gradient", error(norm_gradient, 8, 4))
""",
    "antialias-one-pixel-wide": """
x = torch.arange(4.0).view(1, 1, 4, 1).repeat(1, 1, 1, 2)
print(F.interpolate(x, (2, 1), mode="bilinear", antialias=True).flatten(), "expected 0.71, 2.29")
""",
    "float64-source-pixel-in-float32": """
x = (torch.arange(65535) % 2).double().view(1, 1, -1)
at = (torch.arange(32767).double() + 0.5) * (65535 / 32767) - 0.5
exact = torch.lerp(x[0, 0, at.long()], x[0, 0, (at.long() + 1).clamp(max=65534)], at.frac())
print("error", (F.interpolate(x, 32767, mode="linear")[0, 0] - exact).abs().max())
""",
    "pixel-unshuffle-empty-shape": """
print(F.pixel_unshuffle(torch.empty(0, 2, 4, 4), 2).shape, "expected [0, 8, 2, 2]")
""",
}
for path in sorted(Path(__file__).with_name("torch_cpu_families").glob("*.py")):
    SNIPPETS |= runpy.run_path(str(path))["SNIPPETS"]
PRELUDE = "import torch\nimport torch.nn.functional as F\ntorch.manual_seed(0)\ntorch.set_num_threads(1)\n"

if __name__ == "__main__":
    for name in sys.argv[1:] or SNIPPETS:
        command = [sys.executable, "-W", "ignore", "-c", PRELUDE + SNIPPETS[name]]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        ending = (
            f"exit status {done.returncode}: {done.stderr.strip().rpartition(chr(10))[2]}" if done.returncode else ""
        )
        print(f"== {name}\n{done.stdout}{ending}".rstrip(), flush=True)
