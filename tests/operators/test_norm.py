"""What is particular to RMS norm, batch norm and instance norm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opconform
from opconform.declaration import features
from opconform.engine.check import check_case
from opconform.engine.settings import CheckSettings
from opconform.faults.backend import VariantBackend
from opconform.intercept import describe_call, recognise
from opconform.language import parse_case
from opconform.operators.variants import Variant

TRACKING = "f32[3], f32[3].uniform(0.5,2)"


def check(line, kernel=lambda call: call.correct()):
    case = parse_case(line)
    return check_case(case, VariantBackend(Variant("test", "", (case.last.op,), kernel)), CheckSettings())


@pytest.mark.parametrize(
    ("line", "results"),
    [
        (f"batch_norm(f32[2,3], {TRACKING}, training=True)", 3),
        (f"batch_norm(f32[2,3], {TRACKING})", 1),
        ("batch_norm(f32[2,3], None, None, training=True)", 1),
        (f"instance_norm(f32[2,3,4], {TRACKING})", 3),
        (f"instance_norm(f32[2,3,4], {TRACKING}, use_input_stats=False)", 1),
    ],
)
def test_running_statistics_are_results_only_where_they_are_updated(line, results):
    assert len(parse_case(line).last.results) == results
    assert check(line).status == "pass"


def test_an_update_in_evaluation_is_caught():
    def kernel(call):
        result = call.correct()
        call.updates["running_mean"] = call.running_mean * 0.9
        return result

    assert check(f"batch_norm(f32[2,3], {TRACKING})", kernel).status.fails


def test_a_reversed_momentum_is_caught_in_the_statistics():
    result = check(f"batch_norm(f32[4,3], {TRACKING}, training=True)", lambda call: call.correct(momentum=0.9))
    assert (result.status, result.tensor) == ("wrong", "output.running_mean")


def test_the_statistics_are_dropped_as_a_pair():
    call = parse_case(f"batch_norm(f32[2,3], {TRACKING}, training=True)").last
    assert features.changed(call, {"running_var": None}).text == "batch_norm(f32[2,3], training=True)"


def test_a_kernel_with_torchs_signature_gets_missing_statistics():
    result = check("batch_norm(f32[4,3], training=True)", lambda call: F.batch_norm(**call.args))
    assert result.status == "pass"


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_the_default_eps_is_that_of_the_real_call(dtype):
    line = f"rms_norm({dtype}[2,8].normal(0,0.0003), (8,))"
    assert check(line).status == "pass"
    assert check(line, lambda call: call.correct(eps=torch.finfo(torch.float64).eps)).status == "wrong"


def test_a_nan_must_stay_in_its_channel():
    line = "grad(batch_norm(f32[2,3].values(1,nan,2,3,4,7), bias=f32[3], training=True, eps=0.5))"
    assert check(line).status == "pass"
    assert check(line, lambda call: call.correct() + 0 * call.input.sum()).status == "wrong"


def test_an_infinity_gives_rms_norm_zeros_beside_it():
    line = "rms_norm(f32[2,3].values(1,inf,2,3,4,7), (3,))"
    assert check(line, lambda call: F.rms_norm(call.input, (3,))).status == "pass"
    assert check(line, lambda call: F.rms_norm(call.input.nan_to_num(posinf=0), (3,))).status == "wrong"


@pytest.mark.parametrize(
    ("function", "last", "line"),
    [
        (
            "_native_batch_norm_legit",
            (True, 0.1, 1e-5),
            "batch_norm(f32[2,3], f32[3], f32[3].uniform(0.5,2), training=True)",
        ),
        ("_native_batch_norm_legit_no_training", (0.1, 1e-5), "batch_norm(f32[2,3], f32[3], f32[3].uniform(0.5,2))"),
    ],
)
def test_the_compilers_spellings_are_recognised(function, last, line):
    args = (torch.zeros(2, 3), None, None, torch.zeros(3), torch.ones(3), *last)
    found = recognise(getattr(torch.ops.aten, function).default, args, {}, with_extras=True)
    assert describe_call(*found).text == line.replace(".uniform(0.5,2)", "")


def test_modules_are_captured_and_replayed():
    layers = [
        nn.BatchNorm2d(3),
        nn.BatchNorm2d(3).eval(),
        nn.InstanceNorm2d(3, track_running_stats=True),
        nn.RMSNorm(5),
    ]
    x = torch.randn(2, 3, 4, 5, requires_grad=True)
    with opconform.capture() as captured:
        for layer in layers:
            layer(x).backward(torch.randn_like(x))
    cases = [case for case in map(parse_case, map(str, captured.cases)) if "norm" in case.last.op]
    assert {case.last.op for case in cases} == {"batch_norm", "instance_norm", "rms_norm"}
    assert {check(case.id).status for case in cases} == {"pass"}
