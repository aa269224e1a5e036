import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import opconform
from opconform import Exact, SumOfTerms, Ulps, register_operator
from opconform.language import read_cases

EXAMPLE = Path(__file__).parents[2] / "examples" / "fused_conv_relu.py"
CASES = EXAMPLE.with_suffix(".cases")
KINK = "grad(conv_bias_relu(f32[1,3,4,4].values(0.1,0.2,0.3), f32[2,3,1,1].values(1), f32[2].values(-0.6)))"


@pytest.fixture(params=["stated", "built in"])
def fused(request):
    kernel = runpy.run_path(str(EXAMPLE))["conv_bias_relu"]
    if request.param == "built in":
        register_operator("conv_bias_relu", "conv2d", activation="relu")
    return kernel


def statuses(kernel):
    return {str(opconform.check(case, kernel).status) for case, _ in read_cases(CASES)}


def after_conv(finish):
    def kernel(input, weight, bias=None, stride=1, padding=0):
        sums = F.conv2d(input.float(), weight.float(), None, stride, padding)
        return finish(sums, 0 if bias is None else bias.float().view(-1, 1, 1)).to(input.dtype)

    return kernel


def with_slope(sums, slope):
    return sums.relu().detach() + (sums - sums.detach()) * slope


def test_correct_fused_kernels_pass(fused):
    assert statuses(fused) == statuses(after_conv(lambda sums, bias: (sums + bias).relu())) == {"pass"}


@pytest.mark.parametrize("nudge", [-1e-7, 1e-7])
def test_either_side_of_the_kink_is_right_within_rounding(fused, nudge):
    outcome = opconform.check(KINK, after_conv(lambda sums, bias: (sums + bias + nudge).relu()))
    assert outcome.status in ("pass", "undecided")  # where every sum is on the kink, zeros are right too


@pytest.mark.parametrize(
    "finish",
    [
        lambda sums, bias: sums + bias,
        lambda sums, bias: sums.relu() + bias,
        lambda sums, bias: F.leaky_relu(sums + bias, 1e-9),
        lambda sums, bias: with_slope(sums + bias, 1),
        lambda sums, bias: with_slope(sums + bias, sums > 0),
        lambda sums, bias: with_slope(sums + bias, sums + bias > 0.01),
        lambda sums, bias: with_slope(sums + bias, sums + bias >= 0),
    ],
    ids=["no relu", "late bias", "leak", "no mask", "mask without bias", "mask off by 0.01", "mask passes zero"],
)
def test_wrong_fused_kernels_are_caught(fused, finish):
    assert "wrong" in statuses(after_conv(finish))


def test_relu6_decided_by_a_rounded_output_passes():
    register_operator("conv_relu6", "conv2d", activation="relu6")
    line = "grad(conv_relu6(T[2,8,12,12].uniform(-3,3), T[8,8,3,3])) for T in (f32, f16, bf16)"
    opconform.assert_conforms(line, lambda x, w: F.relu6(F.conv2d(x.float(), w.float()).to(x.dtype)))
    assert opconform.check(line, lambda x, w: F.relu(F.conv2d(x.float(), w.float())).to(x.dtype)).status == "wrong"


def test_exact_with_indices_and_gradients():
    register_operator("take_rows", lambda table, rows: table[rows], Exact())
    line = "grad(take_rows(T[5,3], i64[40].ints(0,4))) for T in (f32, f16)"
    opconform.assert_conforms(line, lambda table, rows: table.float()[rows].to(table.dtype))
    opconform.assert_conforms("take_rows(f32[9,3].special(), i64[40].ints(0,8))", "cpu")
    off_by_an_ulp = opconform.check(line, lambda table, rows: table[rows] * (1 + torch.finfo(table.dtype).eps))
    assert {result.status for result in off_by_an_ulp.results} == {"wrong"}


def test_ulps_are_those_of_the_dtype():
    register_operator("squash", lambda x: x.tanh(), Ulps(2, half=1))
    opconform.assert_conforms(
        "grad(squash(T[999].uniform(-r,r))) for T in (f64, f32, f16, bf16) for r in (1, 20)", "cpu"
    )
    opconform.assert_conforms("squash(f32[99].special())", torch.tanh)
    off = opconform.check("squash(T[99]) for T in (f32, bf16)", lambda x: x.tanh() * (1 + 4 * torch.finfo(x.dtype).eps))
    assert {result.status for result in off.results} == {"wrong"}
    assert opconform.check("grad(squash(f32[99]))", lambda x: x.tanh().detach() + (x - x.detach())).tensor == "x"


def test_a_sum_that_subtracts_needs_its_magnitude():
    def residual(x, w, y):
        return x @ w - y

    line = "grad(residual(f32[64,2], f32[2,7], f32[7]))"
    register_operator("residual", residual, SumOfTerms(3))
    assert "magnitude=" in opconform.check(line, residual).reason
    register_operator("residual", residual, SumOfTerms(3, magnitude=lambda x, w, y: x @ w + y))
    opconform.assert_conforms(line, residual)
    assert opconform.check(line, lambda x, w, y: residual(x, w, y * 1.0001)).status.fails


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("grad", lambda x: x, Exact()), "already has a meaning"),
        (("two words", lambda x: x, Exact()), "identifier"),
        (("mine", lambda x: x), "needs a bound"),
        (("mine", lambda *xs: xs[0], Exact()), "name each parameter"),
        (("mine", lambda x, layout=torch.strided: x, Exact()), "cannot spell"),
        (("mine", "pad"), "no built-in convolution"),
    ],
)
def test_a_bad_registration_names_its_cause(arguments, message):
    with pytest.raises(opconform.UsageError, match=message):
        register_operator(*arguments)


def test_a_shape_that_depends_on_data_is_invalid_and_no_pass():
    register_operator("positives", lambda x: x[x > 0], Exact())
    assert opconform.check("grad(positives(f32[50]))", lambda x: x[x > 0]).status == "invalid"


def test_the_simulator_is_not_installed_for_an_operator_of_this_process():
    register_operator("negate", lambda x: -x, Exact())
    with pytest.raises(opconform.UsageError, match="operators="):
        opconform.check("negate(f32[3])", "sim")


def test_the_command_line_needs_no_flag_for_a_kernels_file_that_registers(tmp_path):
    kernels = tmp_path / "kernels.py"
    kernels.write_text(EXAMPLE.read_text().replace("sums.relu()", "sums.abs()"))
    line = "conv_bias_relu(f32[2,3,9,9], f32[4,3,3,3], f32[4])"
    command = [sys.executable, "-m", "opconform", "run", line, "--backend", kernels, "--out", tmp_path / "out", "-j1"]
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert json.loads((tmp_path / "out" / "results.jsonl").read_text())["status"] == "wrong"


def test_an_operators_file_reaches_the_worker(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("import opconform\nopconform.register_operator('negate', lambda x: -x, opconform.Exact())\n")
    opconform.assert_conforms("grad(negate(f32[3]))", "cpu", operators=file)


def test_other_kernels_files_are_never_imported_by_the_supervisor(tmp_path):
    (tmp_path / "kernels.py").write_text("import torch, opconform\n")
    code = "from opconform.runs.config import Config; import sys; Config(backend='kernels.py').settings()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], cwd=tmp_path, check=True)
