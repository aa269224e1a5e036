"""`half-accumulate` on kernels that keep coordinates, statistics and eps in half, as GPUs do."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F

import opconform

SAMPLING = (
    "grad(grid_sample(T[2,3,5,w], T[2,4,3,2].uniform(-1.3,1.3), mode=m, padding_mode=p, align_corners=a)) "
    "for T in (f16, bf16) for w in (4, 9) for m in ('bilinear', 'bicubic', 'nearest') "
    "for p in ('zeros', 'border', 'reflection') for a in (False, True)"
)
NORMS = (
    "grad(group_norm(T[2,4,n].normal(m, s), 2, T[4], T[4], eps=e)) for T in (f16, bf16) for n in (7, 300) "
    "for m, s in ((0, 1), (3, 1), (0, 0.001)) for e in (1e-5, 1e-6, 0.1)"
)


def grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    """Every step from the grid to a pixel's coordinate is rounded."""
    spans = torch.tensor([x.shape[3], x.shape[2]]) - int(align_corners)
    stretched = (grid.detach() + 1) * spans.to(x.dtype)
    stretched = stretched.double() if align_corners else (stretched - 1).double() + 1
    moved = grid.double() + (stretched / spans - 1 - grid.detach().double())
    return F.grid_sample(x.double(), moved, mode, padding_mode, align_corners).to(x.dtype)


def group_norm(x, groups, weight, bias, eps=1e-5):
    def rounded(values):
        return values + (values.to(x.dtype).double() - values).detach()

    grouped = x.double().view(len(x), groups, -1)
    variance, mean = torch.var_mean(grouped, 2, correction=0, keepdim=True)
    scale = rounded((variance + rounded(torch.tensor(eps, dtype=torch.float64))).rsqrt())
    normalised = rounded((grouped - rounded(mean)) * scale).view(x.shape)
    return (normalised * weight.double()[:, None] + bias.double()[:, None]).to(x.dtype)


def statuses(line, kernel, **options):
    return Counter(str(each.status) for each in opconform.check(line, kernel, **options).results)


@pytest.mark.parametrize(("line", "kernel"), [(SAMPLING, grid_sample), (NORMS, group_norm)])
def test_the_allowance_covers_them(line, kernel):
    assert statuses(line, kernel)["imprecise"] > 20
    counts = statuses(line, kernel, allow="half-accumulate")
    assert set(counts) <= {"pass", "undecided"} and counts["pass"] >= 0.8 * counts.total()


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("width", [16, 40, 600])
def test_a_sample_from_the_wrong_pixel_never_passes(mode, width):
    def shifted(x, grid, mode="bilinear"):
        moved = grid.double() + torch.tensor([2 / width, 0]) * (grid[..., :1] > 0.5)
        return F.grid_sample(x.double(), moved, mode, align_corners=False).to(x.dtype)

    line = f"grid_sample(T[1,2,3,{width}], T[1,8,8,2], mode='{mode}') for T in (f16, bf16)"
    assert "pass" not in statuses(line, shifted, allow="half-accumulate")


def test_a_sum_may_overflow_but_never_passes_and_saturating_stays_wrong():
    def overflows(x, size):
        return x.sum(-1, keepdim=True) / x.shape[-1]

    def saturates(x, weight):
        return F.conv1d(x.double(), weight.double()).clamp(-65504, 65504).half()

    mean = "adaptive_avg_pool1d(f16[2,3,8].uniform(20000,60000), 1)"
    assert statuses(mean, overflows) == {"wrong": 1}
    assert statuses(mean, overflows, allow="half-accumulate") == {"undecided": 1}
    product = "conv1d(f16[1,1,40].uniform(100,350), f16[1,1,1].values(200))"
    assert statuses(product, saturates) == statuses(product, saturates, allow="half-accumulate") == {"wrong": 1}
