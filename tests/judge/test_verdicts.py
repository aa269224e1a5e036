"""The judge both ways: wrong kernels fail, and each kind of legitimate difference passes."""

import math

import pytest
import torch
import torch.nn.functional as F

import opconform
from opconform.faults.backend import VariantBackend
from opconform.faults.library import correct_kernel, get_variant
from opconform.language import parse_case

CASES = [
    "conv2d(T[2,3,6,6], T[4,3,3,3], T[4], padding=1)",
    "conv_transpose1d(T[2,4,6], T[4,2,3], stride=2, groups=2)",
    "avg_pool2d(T[2,3,6,6], 3, stride=2)",
    "adaptive_avg_pool1d(T[2,3,7], 3)",
    "max_pool2d(T[2,3,6,6], 3, stride=1)",
    "pad(T[2,3,6], (2,3), mode='reflect')",
    "group_norm(T[2,4,9], 2, T[4], T[4])",
    "interpolate(T[2,3,5,6], (7,4), mode='bicubic')",
    "interpolate(T[2,3,9,9], 4, mode='bilinear', antialias=True)",
    "interpolate(T[2,3,5], 8)",
    "grid_sample(T[2,3,5,6], T[2,4,3,2], padding_mode='reflection')",
    "affine_grid(T[2,2,3], (2,1,3,4))",
    "pixel_shuffle(T[2,8,3,3], 2)",
]
#: A few times the rounding of each type.
NUDGE = {"f64": 1e-11, "f32": 2e-4, "f16": 4e-3, "bf16": 3e-2}


def nudged(tensor, share):
    """Its largest element is off."""
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    flat[flat.abs().argmax()] *= 1 + share
    return flat.view(tensor.shape)


def status(line, kernel, **options):
    return opconform.check(line, kernel, **options).status


def right(line):
    return correct_kernel(parse_case(line).last.op)


@pytest.mark.parametrize("dtype", NUDGE)
@pytest.mark.parametrize("line", CASES)
def test_one_wrong_element_fails_forward_and_backward(line, dtype):
    line = line.replace("T[", f"{dtype}[")
    kernel = right(line)

    def wrong_gradient(x, *args, **kwargs):
        x = x.view_as(x)
        x.register_hook(lambda gradient: nudged(gradient, NUDGE[dtype]))
        return kernel(x, *args, **kwargs)

    assert status(f"grad({line})", kernel) == "pass"
    forward = opconform.check(line, lambda *args, **kwargs: nudged(kernel(*args, **kwargs), NUDGE[dtype]))
    assert (forward.status.fails, forward.tensor, forward.wrong) == (True, "output", 1)
    assert abs(forward.worst.got - forward.worst.expected) > forward.worst.bound
    backward = opconform.check(f"grad({line})", wrong_gradient)
    assert (backward.status.fails, backward.wrong) == (True, 1)
    assert backward.tensor in ("input", "theta")


def tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def in_half(x, w):
    total = torch.zeros((), dtype=x.dtype)
    for channel in range(x.shape[1]):
        total = total + F.conv1d(x[:, channel, None].float(), w[:, channel, None].float()).to(x.dtype)
    return total


@pytest.mark.parametrize(
    ("kind", "line", "kernel"),
    [
        ("tf32", "conv1d(f32[2,32,20], f32[4,32,2])", lambda x, w: F.conv1d(tf32(x), tf32(w))),
        ("tf32", "conv1d(f32[2,8000,9], f32[8,8000,2])", lambda x, w: F.conv1d(tf32(x), tf32(w))),
        ("half-accumulate", "conv1d(f16[2,64,9].uniform(0,1), f16[4,64,1].uniform(0,1))", in_half),
        (
            "half-compute",
            "conv1d(f32[2,8,20], f32[4,8,2])",
            lambda x, w: F.conv1d(x.half().float(), w.half().float()).half().float(),
        ),
        ("half-compute", "pad(f32[4,5], (1,1))", lambda x, p: F.pad(x.half(), p).float()),
    ],
)
def test_lower_precision_is_named_and_can_be_allowed(kind, line, kernel):
    result = opconform.check(line, kernel)
    assert result.status == "imprecise"
    assert f"--allow {kind}" in result.reason
    assert status(line, kernel, allow=kind) == "pass"
    assert status(line, kernel, allow=f"{kind}:group_norm") == "imprecise"
    assert status(line, lambda *args: nudged(kernel(*args), 0.5), allow=kind) == "wrong"


def test_bias_inside_every_bound_is_caught():
    line = "conv1d(f32[2,4000,20].uniform(0,1), f32[4,4000,1].uniform(0,1))"
    result = opconform.check(line, lambda x, w: F.conv1d(x, w) * (1 + 2e-5))
    assert (result.status.fails, result.symptom) == (True, "statistics")


def test_one_lost_term_among_many_is_caught_on_whole_numbers():
    line = "conv1d(f32[1,60000,1].values(1,2), f32[1,60000,1].values(1))"
    assert status(line, F.conv1d) == "pass"
    assert status(line, lambda x, w: F.conv1d(x[:, 1:], w[:, 1:]), allow="tf32") == "wrong"


def test_truncating_instead_of_rounding_fails():
    def truncated(x, size):
        return (F.avg_pool1d(x.float(), size).view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()

    assert status("avg_pool1d(bf16[2,3,30], 3)", truncated).fails


def test_overflow_must_give_infinity():
    line = "conv1d(f16[1,4,3].values(300), f16[1,4,1].values(300))"
    assert status(line, right(line)) == "pass"
    assert status(line, lambda x, w: F.conv1d(x.float(), w.float()).clamp(max=65504).half()).fails


def test_ties_may_go_to_any_maximum_but_only_once():
    line = "grad(max_pool1d(f32[2,3,8].ints(0,1), 2))"

    def to_all(x, size):
        windows = x.unflatten(-1, (-1, size))
        top = windows.detach().amax(-1, keepdim=True)
        return top[..., 0] + ((windows - windows.detach()) * (windows == top)).sum(-1)

    assert status(line, lambda x, size: F.max_pool1d(x.flip(-1), size).flip(-1)) == "pass"
    assert status(line, lambda x, size: x.unflatten(-1, (-1, size)).amax(-1)) == "pass"
    assert status(line, to_all) == "wrong"


def test_an_index_must_lie_in_its_own_window():
    def pool(shift):
        def kernel(x, size, return_indices):
            values, indices = F.max_pool1d(x, size, return_indices=True)
            return values, (indices + shift) % 8

        return kernel

    line = "max_pool1d(f32[1,1,8].values(1), 2, return_indices=True)"
    assert [status(line, pool(shift)) for shift in (0, 1, 2)] == ["pass", "pass", "wrong"]


def test_nearest_may_take_either_pixel_only_where_the_coordinate_is_in_doubt():
    def by(index):
        return lambda x, size: x[..., index(torch.arange(size), x.shape[-1], size)]

    assert status("grad(interpolate(f32[1,2,26], 22))", by(lambda i, n, out: i * n // out)) == "pass"
    assert status("grad(interpolate(f32[1,2,26], 22))", F.interpolate) == "pass"
    assert status("interpolate(f32[1,2,8], 4)", by(lambda i, n, out: (i * n // out - 1).clamp(min=0))) == "wrong"


def test_nan_may_neither_vanish_nor_leave_its_window():
    line = "avg_pool1d(f32[1,2,4].values(nan,1,2,3,4,5,6,7), 2)"
    assert status(line, lambda x, k: F.avg_pool1d(x, k) + 0 * x.sum(-1, keepdim=True)) == "wrong"
    assert status(line, F.avg_pool1d) == "pass"
    assert status(line, lambda x, k: F.avg_pool1d(x.nan_to_num(), k)) == "wrong"


def test_one_pass_variance_fails():
    def one_pass(x, groups):
        flat = x.view(len(x), groups, -1)
        mean = flat.mean(-1, keepdim=True)
        return ((flat - mean) * (flat.square().mean(-1, keepdim=True) - mean.square() + 1e-5).rsqrt()).view(x.shape)

    assert status("group_norm(f32[2,4,25], 2)", one_pass) == "pass"
    assert status("group_norm(f32[2,4,25].normal(1000,1), 2)", one_pass) == "wrong"


@pytest.mark.parametrize(
    "line",
    [
        "interpolate(f32[1,2,5,6], scale_factor=1.05, mode='bilinear')",
        "pad(f32[2,2,4], (3,-2), mode='circular')",
        "conv1d(f32[1,1,4], f32[1,1,2].values(inf,1))",
        "grad(grid_sample(f32[1,1,3,3], f32[1,2,2,2].values(nan,0.5,0), padding_mode='border'))",
        "grad(max_pool2d(f32[1,1,1,7], 2, padding=1, dilation=2))",
    ],
)
def test_case_with_no_single_answer_is_undecided(line):
    call = parse_case(line).last

    def anything(*args, **kwargs):
        return torch.full(call.output_shape, 7.0) + sum(
            arg.nan_to_num(0, 0, 0).sum() for arg in args if torch.is_tensor(arg)
        )

    assert status(line, anything) == "undecided"


@pytest.mark.parametrize(
    ("line", "kernel"),
    [
        (
            "interpolate(f32[1,1,4,2].values(0,0,1,1,2,2,3,3), (2,1), mode='bilinear', antialias=True)",
            lambda *a, **k: torch.tensor([5 / 7, 16 / 7]).view(1, 1, 2, 1),
        ),
        ("pixel_unshuffle(f32[0,2,4,4], 2)", lambda x, r: torch.empty(0, 8, 2, 2)),
        ("pad(i64[1].values(5), (0,1), value=9007199254740995)", lambda x, p, value: torch.tensor([5, value])),
        ("grad(group_norm(f32[2,2,3], 1, bias=f32[2]))", lambda x, g, bias: F.group_norm(x, g) + bias[:, None]),
    ],
)
def test_torchs_own_flaws_are_not_the_reference(line, kernel):
    assert status(line, kernel) == "pass"


def write_past(x, pad):
    x.as_strided((x.numel() + 1,), (1,))[-1] = 0
    return F.pad(x, pad)


def test_unwritten_zeros_are_not_right_by_luck():
    def kernel(x, pad):
        output = torch.empty(len(x) + sum(pad))
        output[pad[0] : -pad[1]] = x
        return output

    assert opconform.check("pad(f32[4], (30000,30000))", kernel).wrong > 59_000


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (lambda x, p: F.pad(x, p).double(), "dtype torch.float64"),
        (lambda x, p: F.pad(x, p)[None], "shape [1, 6]"),
        (lambda x, p: F.pad(x, p).numpy(), "returned ndarray"),
        (lambda x, p: F.pad(x, p).to("meta"), "not a dense tensor"),
        (lambda x, p: (F.pad(x, p), x.zero_())[0], "changed its input"),
        (lambda x, p: (F.pad(x, p), x.unsqueeze_(0))[0], "changed the shape"),
        (write_past, "wrote outside its input"),
    ],
)
def test_form_and_side_effects(kernel, reason):
    result = opconform.check("pad(f32[4], (1,1))", kernel)
    assert result.status == "wrong"
    assert reason in result.reason


def test_faults_that_one_call_cannot_show():
    buffer, cache, runs = torch.zeros(6), {}, iter(range(100))
    twice = "pad(f32[4], (1,1)); pad(f32[4], (1,1))"
    assert "overwrote the output of call 1" in opconform.check(twice, lambda x, p: buffer.copy_(F.pad(x, p))).reason
    assert opconform.check(twice, lambda x, p: cache.setdefault(x.data_ptr(), F.pad(x, p)).clone()).call == 2
    assert opconform.check("repeat(pad(f32[4], (1,1)), 9)", lambda x, p: F.pad(x, p) + (next(runs) == 6)).attempt == 7


def test_rejects():
    line = "rejects(pad(f32[1,2,4], (4,0), mode='reflect'))"
    assert [status(line, kernel) for kernel in (F.pad, lambda x, *a, **k: x, {})] == ["pass", "wrong", "unsupported"]


def test_kernel_may_name_its_parameters_as_it_likes():
    def conv2d(x, w, b=None, s=1, p=0, d=1, g=1):
        return F.conv2d(x, w, b, s, p, d, g)

    assert status("conv2d(f32[1,4,5,5], f32[2,2,3,3], f32[2], padding=1, groups=2)", conv2d) == "pass"


def test_forward_only_kernel_is_judged_before_it_is_unsupported():
    assert status("grad(pad(f32[4], (1,1)))", lambda x, p: F.pad(x.detach(), p)) == "unsupported"
    assert status("grad(pad(f32[4], (1,1)))", lambda x, p: F.pad(x.detach(), p, value=1)) == "wrong"


def test_rtol_lets_rare_errors_through_and_bounds_do_not():
    line = "pad(f32[200,200], (1,1))"
    rare = lambda x, p: nudged(F.pad(x, p), 1.0)  # noqa: E731
    assert (status(line, rare, check="rtol"), status(line, rare)) == ("pass", "wrong")
    assert status(line, lambda x, p: F.pad(x, p) + 0.01, check="rtol") == "wrong"


@pytest.mark.parametrize(
    "line",
    [
        "conv2d(f32[1,2,1300,1000], f32[2,2,3,2], stride=(2,1), padding=(4,1), dilation=(2,1))",
        "grad(conv1d(f32[6,2,200000], f32[2,2,2], f32[2]))",
        "grad(group_norm(f32[3,8,300,200].channels_last, 4, f32[8], f32[8]))",
        "grad(max_pool2d(f32[3,8,400,300], 2))",
        "grid_sample(f32[2,4,9,9], f32[2,350,350,2])",
        "affine_grid(f32[5,2,3], (5,1,700,600))",
    ],
)
def test_large_case_is_judged_in_blocks_to_its_last_element(line):
    from opconform.declaration.cost import case_cost

    case, kernel = parse_case(line), right(line)

    def last_is_wrong(*args, **kwargs):
        output = kernel(*args, **kwargs).contiguous()
        return output + (torch.arange(output.numel()) == output.numel() - 1).view(output.shape)

    assert case_cost(case).large
    assert status(line, kernel) == "pass"
    result = opconform.check(line, last_is_wrong)
    assert (result.wrong, result.elements) == (1, math.prod(case.last.output_shape))
    assert result.worst.index == tuple(size - 1 for size in case.last.output_shape)


def test_a_large_case_that_only_torchs_channels_last_kernel_refuses_is_the_kernels_error():
    def refuses(*args, **kwargs):
        raise RuntimeError("too many elements")

    assert status("max_pool2d(u8[4,4,512,512].channels_last, 2)", refuses) == "error"
    assert status("max_pool2d(u8[4,4,512,512].channels_last, 2, padding=2)", refuses) == "invalid"


def test_wrong_indices_of_a_half_pool_are_wrong():
    def kernel(x, size, return_indices):
        values, indices = F.max_pool1d(x, size, return_indices=True)
        return values, indices.flip(-1)

    assert status("max_pool1d(f16[1,2,8], 2, return_indices=True)", kernel) == "wrong"


def test_a_sequential_variance_may_drift_after_one_huge_term():
    backend = VariantBackend(get_variant("group_norm_sequential"))
    assert opconform.check("grad(group_norm(f32[1,2,1,n].spikes(1000000000), 2)) for n in range(275, 290)", backend)
