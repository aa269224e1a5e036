import pytest
import torch
import torch.nn.functional as F

import opconform
from opconform.faults.library import correct_kernel
from opconform.language import parse_case
from opconform.operators.conv.alternatives.transforms import TILE_OF_4, _transform

LONG_SUMS = [
    "avg_pool2d(T[1,8,14,14], 14)",
    "avg_pool2d(T[1,8,56,56], 56)",
    "adaptive_avg_pool1d(T[2,3,5000].uniform(0,1), 1)",
    "conv2d(T[1,512,4,4], T[8,512,3,3])",
    "conv_transpose1d(T[1,4096,3], T[4096,2,3])",
    "group_norm(T[2,4,3000].normal(30,1), 2)",
    "interpolate(T[1,2,300,300], 2, mode='bilinear', antialias=True)",
]


@pytest.mark.parametrize("factor", [0, -1, 2])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("line", LONG_SUMS)
def test_no_allowance_passes_or_explains_a_gross_error(line, dtype, factor):
    line = line.replace("T[", f"{dtype}[")
    right = correct_kernel(parse_case(line).last.op)

    def gross(*args, **options):
        return right(*args, **options) * factor

    assert opconform.check(line, gross).status == "wrong"
    assert opconform.check(line, gross, allow=["half-accumulate"]).status in ("wrong", "undecided")
    assert opconform.check(line, right, allow=["half-accumulate"]).status == "pass"


def test_a_bound_that_admits_zero_decides_nothing():
    line = "group_norm(f32[1,2,4000].normal(1e6,1), 1)"
    outcome = opconform.check(line, lambda x, groups: torch.zeros_like(x))
    assert outcome.status == "undecided" and "all-zero" in outcome.reason


def test_torch_npus_rule_decides_nothing_on_tiny_values():
    line = "avg_pool2d(f32[1,2,4,4].uniform(-1e-6,1e-6), 2)"
    assert opconform.check(line, lambda x, size: F.avg_pool2d(x, size) * 0, check="rtol").status == "undecided"


@pytest.mark.parametrize(
    "line", ["avg_pool1d(f32[1,1,40].spikes(nan), 2)", "adaptive_avg_pool1d(f32[1,1,40].spikes(inf), 20)"]
)
def test_a_pools_nan_stays_in_its_windows(line):
    right = correct_kernel(parse_case(line).last.op)
    assert opconform.check(line, right)
    assert opconform.check(line, lambda x, size: right(x, size) + 0 * x.sum()).status == "wrong"


def test_a_convolutions_nan_may_fill_a_tile_or_a_row_but_not_all_that_follows_it():
    line = "conv1d(f32[1,1,1100].spikes(nan), f32[1,1,1])"

    def spoiling(columns):
        def kernel(x, weight):
            y = F.conv1d(x, weight)
            y[..., columns] = torch.nan
            return y

        return opconform.check(line, kernel).status

    assert [spoiling(slice(*ends)) for ends in ((0, 64), (0, None), (4, None))] == ["pass", "pass", "wrong"]


def raising(error):
    def kernel(*args, **options):
        raise error

    return kernel


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (raising(ValueError("the padding is too wide")), "pass"),
        (raising(AssertionError()), "pass"),
        (raising(TypeError("no such padding")), "pass"),
        (lambda *args, **options: eval("misspelt"), "error"),
        (lambda x, *args, **options: x.misspelt, "error"),
        (lambda *args, **options: __import__("no_such_library"), "error"),
        (lambda x: x, "error"),
        (lambda x, pad, mode: {}[mode], "undecided"),
    ],
)
def test_a_bug_is_no_refusal(kernel, status):
    assert opconform.check("rejects(pad(f32[1,2,4], (4,0), mode='reflect'))", kernel).status == status


def shortened(tensor):
    return (tensor.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def winograd_in_tf32(x, weight):
    tiles = shortened(_transform(x.unfold(2, 6, 4).unfold(3, 6, 4), TILE_OF_4.input, 2))
    products = torch.einsum("nchwij,fcij->nfhwij", tiles, shortened(_transform(weight, TILE_OF_4.weight, 2)))
    return _transform(products, TILE_OF_4.output, 2).permute(0, 1, 2, 4, 3, 5).flatten(4).flatten(2, 3)


@pytest.mark.parametrize("channels", [17, 256, 1024])
def test_tf32_admits_winograd_but_no_scale_and_no_lost_channel(channels):
    line = f"conv2d(f32[2,{channels},18,18], f32[8,{channels},3,3])"
    assert opconform.check(line, winograd_in_tf32, allow=["tf32"])
    for allow in ([], ["tf32"]):
        assert opconform.check(line, lambda x, w: 1.02 * F.conv2d(x, w), allow=allow).status == "wrong"
    if channels <= 256:
        assert opconform.check(line, lambda x, w: F.conv2d(x[:, 4:], w[:, 4:]), allow=["tf32"]).status == "wrong"
