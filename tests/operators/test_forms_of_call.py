"""Mixed dtypes, bool and fp8, out=, calls in place, second derivatives and memory formats, as a kernel meets them."""

import pytest
import torch
import torch.nn.functional as F
from cli_tools import opconform, stored, write_kernels

from opconform import Ulps, register_operator
from opconform.backends.base import Backend
from opconform.backends.functions import Functions
from opconform.declaration import elementwise
from opconform.engine.check import check_case
from opconform.engine.settings import CheckSettings
from opconform.errors import CaseError
from opconform.language import parse_case
from opconform.numerics.allowances import Allowances

STRIDED_OUT = "avg_pool2d(f32[1,2,4,4], 2, out=f32[1,2,2,2].strided)"
MIXED = "grad(group_norm(f16[2,4,9], 2, f32[4], f32[4]))"


def check(line, kernel, **settings):
    return check_case(parse_case(line), Functions(lambda op: kernel, Backend(), "kernels"), CheckSettings(**settings))


def outcome(line, kernel, **settings):
    result = check(line, kernel, **settings)
    return result.status, result.symptom, result.tensor


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("conv1d(f32[1,1,3], f32[1,1,1], out=f32[1,1,3])", "no parameter 'out'"),
        ("avg_pool2d(f32[1,2,4,4], 2, out=f32[1,2,2,3])", r"out must hold the result, f32\[1,2,2,2\]"),
        ("avg_pool2d(f32[2,2,4,4], 2, out=f32[2,2,2,2].expanded)", "share memory"),
        (f"grad({STRIDED_OUT})", "does not go with out="),
        ("avg_pool2d_(f32[1,2,4,4], 2)", "no form that works in place"),
        ("avg_pool2d(bool[1,2,4,4], 2)", "cannot be bool"),
        ("grad(pad(f8e4m3[3], (1,1)))", "floating-point"),
        ("pad(f32[2,3].permuted(0,0), (1,1))", "permuted"),
        ("grad(grad(grad(pad(f32[3], (1,1)))))", "grad"),
    ],
)
def test_a_form_that_the_operator_lacks_is_refused_when_it_is_read(line, complaint):
    with pytest.raises(CaseError, match=complaint):
        parse_case(line)


def test_a_permuted_tensor_has_its_dimensions_in_that_order_and_an_offset_beside_it():
    seen = []
    check("pad(f32[2,3,4].permuted(2,0,1).offset, (1,1))", lambda x, pad: seen.append(x) or F.pad(x, pad))
    assert (seen[0].stride(), seen[0].storage_offset()) == ((3, 1, 6), 3)


def test_out_is_unsupported_without_such_a_parameter():
    assert check(STRIDED_OUT, lambda x, kernel_size, **options: F.avg_pool2d(x, kernel_size)).status == "unsupported"


def test_out_is_unsupported_for_a_backend_whose_run_does_not_know_it():
    class Older(Backend):
        def run(self, call, arguments):
            return F.avg_pool2d(arguments["input"], arguments["kernel_size"])

    assert check_case(parse_case(STRIDED_OUT), Older(), CheckSettings()).status == "unsupported"


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda out, y: out.copy_(y), ("pass", None, None)),
        (lambda out, y: y, ("wrong", "destination", "out")),
        (lambda out, y: out, ("wrong", "values", "output")),
        (lambda out, y: out.add_(y), ("wrong", "values", "output")),
        (lambda out, y: (out.as_strided((15,), (1,)).zero_(), out.copy_(y))[1], ("wrong", "mutation", "out")),
    ],
)
def test_out_must_hold_the_result_and_its_gaps_their_poison(write, expected):
    assert outcome(STRIDED_OUT, lambda x, kernel_size, out: write(out, F.avg_pool2d(x, kernel_size))) == expected


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (torch.Tensor.sin_, ("pass", None, None)),
        (torch.sin, ("wrong", "destination", "input")),
        (torch.Tensor.cos_, ("wrong", "values", "output")),
    ],
)
@pytest.mark.parametrize("line", ["sin_(f32[3,5].strided)", "grad(sin_(f32[3,5].transposed))"])
def test_a_call_in_place_writes_its_first_tensor_anew_in_each_run(line, kernel, expected):
    register_operator(elementwise("sin").in_place(), bound=Ulps(2))
    assert outcome(line, kernel, repeat=3) == expected


def widely(x, groups, weight, bias):
    return F.group_norm(x.double(), groups, weight.double(), bias.double()).to(x.dtype)


def test_mixed_results_have_torchs_dtypes():
    assert check(MIXED, widely).status == "pass"
    promoted = outcome(MIXED, lambda x, groups, weight, bias: F.group_norm(x.float(), groups, weight, bias))
    assert promoted == ("wrong", "dtype", "output")


def test_float32_parameters_that_are_kept_in_half_are_a_lower_precision():
    def narrowing(x, groups, weight, bias):
        return widely(x, groups, weight.half(), bias.half())

    assert check(MIXED, narrowing).precision == "half-accumulate"
    assert check(MIXED, narrowing, allow=Allowances.parse(["half-accumulate"])).status == "pass"


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (AssertionError(), "unsupported"),
        (RuntimeError("expected scalar type Half but found Float"), "unsupported"),
        (RuntimeError("an illegal memory access was encountered"), "error"),
        (NameError("x"), "error"),
    ],
)
@pytest.mark.parametrize("line", [MIXED, "pad(f8e5m2[3], (1,1))", "pixel_shuffle(bool[4,1,1], 2)"])
def test_a_kernel_may_refuse_optional_dtypes(line, error, status):
    def refusing(*args, **kwargs):
        raise error

    assert check(line, refusing).status == status


@pytest.mark.parametrize("dtype", ["bool", "f8e4m3", "f8e5m2"])
def test_bool_and_fp8_must_be_moved_exactly(dtype):
    line = f"pad({dtype}[5,9], (1,2))"
    assert check(line, F.pad).status == "pass"
    assert check(line, lambda x, pad: F.pad(x, pad[::-1])).status == "wrong"


def sine_with(backward, save=lambda x: (x,)):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(*save(x))
            return x.sin()

    Sine.backward = staticmethod(backward)
    return Sine.apply


def plain_backward(ctx, gradient):
    return gradient * ctx.saved_tensors[0].cos()


def skewed_backward(ctx, gradient):
    (x,) = ctx.saved_tensors
    return gradient * (x.cos() + (x - x.detach()))


@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (sine_with(plain_backward), "pass"),
        (sine_with(skewed_backward), "wrong"),
        (sine_with(torch.autograd.function.once_differentiable(plain_backward)), "unsupported"),
        (sine_with(lambda ctx, g: g * ctx.saved_tensors[0], save=lambda x: (x.cos(),)), "unsupported"),
        (sine_with(lambda ctx, g: torch.from_numpy(plain_backward(ctx, g).numpy())), "unsupported"),
    ],
)
def test_a_second_derivative_is_judged_where_the_backward_pass_can_be_differentiated(kernel, status):
    register_operator(elementwise("sin", torch="torch.sin"), bound=Ulps(2))
    assert check("grad(grad(sin(f32[9])))", kernel).status == status


def test_a_wrong_gradient_is_not_hidden_by_a_missing_second_derivative():
    register_operator(elementwise("sin", torch="torch.sin"), bound=Ulps(2))
    kernel = sine_with(torch.autograd.function.once_differentiable(lambda ctx, gradient: gradient * 1))
    assert outcome("grad(grad(sin(f32[9])))", kernel) == ("wrong", "values", "input")


def test_an_odd_memory_format_is_noted_and_fails_only_with_check_strides():
    line = "avg_pool2d(f32[2,3,4,4].channels_last, 2)"

    def contiguous(x, kernel_size):
        return F.avg_pool2d(x.contiguous(), kernel_size)

    noted = check(line, contiguous)
    assert (noted.status, noted.odd_format) == ("pass", "output: it is contiguous, where torch's is channels_last")
    assert outcome(line, contiguous, check_strides=True) == ("wrong", "format", "output")
    assert check(line, F.avg_pool2d, check_strides=True).status == "pass"
    assert check(line, F.avg_pool2d).odd_format is None


FAULTY = """
FAULT = os.environ.get("FAULT") != "0"

def avg_pool2d(input, kernel_size, out=None):
    y = F.avg_pool2d(input.contiguous() if FAULT else input, kernel_size)
    return y if out is None or FAULT else out.copy_(y)

def avg_pool3d(input, kernel_size, out):
    if FAULT and not out.is_contiguous():
        out.as_strided((2,), (1,)).zero_()
    return out.copy_(F.avg_pool3d(input, kernel_size))

def conv1d(input, weight):
    return F.conv1d(input, weight) + FAULT * ((input - input.detach()) ** 2).sum()

def group_norm(input, num_groups, weight):
    weight = weight * 2 if FAULT and weight.dtype != input.dtype else weight
    return F.group_norm(input.double(), num_groups, weight.double()).to(input.dtype)

def pad(input, pad):
    return F.pad(input, pad, value=FAULT and input.element_size() == 1)
"""
NEEDS = {
    "avg_pool2d(f32[2,3,4,4].channels_last, 2)": "input layout channels_last",
    "avg_pool2d(f32[2,3,4,4], 2, out=f32[2,3,2,2])": "out=",
    "avg_pool3d(f32[1,2,4,4,4], 2, out=f32[1,2,2,2,2].strided)": "out layout",
    "grad(grad(conv1d(f32[2,2,5], f32[3,2,2])))": "a second derivative",
    "group_norm(f16[2,4,5], 2, f32[4])": "weight dtype f32",
    "pad(f8e4m3[4,5], (1,1))": "",
}


def test_each_form_is_shrunk_and_explained_and_has_a_script(tmp_path, monkeypatch):
    kernels = write_kernels(tmp_path, FAULTY)
    done = opconform(tmp_path, "run", *NEEDS, "--backend", kernels, "--check-strides")
    assert done.returncode == 1, done.stderr
    findings = stored(tmp_path, "findings.json")
    assert len(findings) == len(NEEDS), done.stdout
    for line, need in NEEDS.items():
        (finding,) = [each for each in findings if each["worst_case"] == line]
        assert need in "; ".join(finding["needs"]), finding
        script = compile((tmp_path / "opconform-results" / finding["repro"]).read_text(), "script", "exec")
        monkeypatch.setenv("FAULT", "0")
        exec(script, {})
        monkeypatch.setenv("FAULT", "1")
        with pytest.raises(SystemExit):
            exec(script, {})
