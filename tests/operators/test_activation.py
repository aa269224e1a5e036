"""What is particular to the activations: their several right answers, and torch's names for them."""

import math

import pytest
import torch
import torch.nn.functional as F

from opconform.engine.check import check_case
from opconform.engine.settings import CheckSettings
from opconform.faults.backend import VariantBackend
from opconform.intercept import describe_call, recognise
from opconform.language import parse_case
from opconform.operators.tricks import wrong_gradient, wrong_output
from opconform.operators.variants import Variant


def status(line, kernel=lambda call: call.correct()):
    case = parse_case(line)
    return check_case(case, VariantBackend(Variant("test", "", (case.last.op,), kernel)), CheckSettings()).status


def first_is(value):
    def change(right, *_):
        right.view(-1)[0] = value
        return right

    return change


@pytest.mark.parametrize(
    ("line", "right", "wrong"),
    [
        ("gelu(f32[2].values(-inf,1))", (0, math.nan), (-math.inf, -1e-3)),
        ("gelu(f32[2].values(inf,1))", (math.inf,), (math.nan, 3e38)),
        ("gelu(f32[2].values(-7,1))", (0, -9e-12), (-1e-4,)),
        ("silu(f32[2].values(-20,1))", (-4.1223072e-8,), (0,)),
        ("silu(f32[2].values(-90,1))", (0, -7.374611e-38), (math.nan,)),
        ("hardswish(f32[2].values(3e38,1))", (3e38, math.inf), (math.nan,)),
        ("hardswish(f16[2].values(6e4,1))", (6e4,), (math.inf,)),
        ("softplus(f32[2].values(100,1), 1, 1000)", (100, math.inf), (math.nan,)),
        ("softplus(f64[2].values(800,1), 1, 1000)", (800, math.inf), (math.nan, 801)),
        ("softplus(f32[2].values(10,1), 0.1, 1)", (10, 13.132617), (11.5,)),
        ("softplus(f32[2].values(2,1), 0.5, 1)", (2.6265234,), (2,)),
        ("relu(f32[2].values(nan,1))", (math.nan,), (0,)),
        ("softmax(f32[3].values(-inf,1,2), 0)", (0,), (1e-30, math.nan)),
        ("softmax(f32[2,2].values(-inf,-inf,1,2), 1)", (math.nan,), (0, 0.5)),
        ("log_softmax(f32[3].values(-inf,1,2), 0)", (-math.inf,), (-3e38, math.nan)),
        ("softmax(f32[2].values(0,1), 0, dtype=f64)", (1 / (1 + math.e),), (0.2689414322376251,)),
        ("softmax(f32[2].values(1000.4,1000), 0, dtype=bf16)", (0.5,), (0.5987,)),
    ],
)
def test_what_is_right_for_an_output(line, right, wrong):
    for value in (*right, *wrong):
        found = status(line, lambda call, value=value: wrong_output(call, first_is(value), when=True))
        assert found == ("pass" if value in right else "wrong"), value


@pytest.mark.parametrize(
    ("call", "right", "wrong"),
    [
        ("relu(f32[2].values(nan,1))", (0, 1, math.nan), (2,)),
        ("relu(f32[2].values(0,1))", (0,), (0.5, 1)),
        ("leaky_relu(f32[2].values(0,1), 0.25)", (0.25,), (0, 1)),
        ("silu(f32[2].values(inf,1))", (1, math.nan), (0,)),
        ("gelu(f32[2].values(1e20,1), 'tanh')", (1, math.nan), (0,)),
        ("gelu(f32[2].values(1e4,1), 'tanh')", (1,), (math.nan, 1.001)),
        ("hardswish(f32[2].values(2.9999998,1))", (1, 1.5), (1.25,)),
    ],
)
def test_what_is_right_for_a_gradient(call, right, wrong):
    for value in (*right, *wrong):
        found = status(
            f"grad({call}, values(1))",
            lambda call, value=value: wrong_gradient(call, "input", first_is(value), when=True),
        )
        assert found == ("pass" if value in right else "wrong"), value


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(("asked", "given"), [("none", "tanh"), ("tanh", "none")])
def test_the_forms_of_gelu_are_told_apart(dtype, asked, given):
    line = f"gelu({dtype}[64].uniform(-4,4), '{asked}')"
    assert status(line) == "pass"
    assert status(line, lambda call: call.correct(approximate=given)).fails


@pytest.mark.parametrize(
    "line", ["gelu(i32[3])", "softmax(i64[3], 0)", "softmax(f32[3], 1)", "grad(leaky_relu_(f32[3], -1))"]
)
def test_what_torch_refuses_is_invalid(line):
    assert status(line) == "invalid"


X = torch.ones(2, 3, 4, dtype=torch.float16)


@pytest.mark.parametrize(
    ("function", "args", "line"),
    [
        (F.softmax, (X,), "softmax(f16[2,3,4], 0)"),
        (F.log_softmax, (X[0], None, 5, torch.float32), "log_softmax(f16[3,4], 1, dtype=f32)"),
        (torch.Tensor.softmax, (X, -1, torch.float32), "softmax(f16[2,3,4], -1, dtype=f32)"),
        (torch.special.log_softmax, (X, 1), "log_softmax(f16[2,3,4], 1)"),
        (torch.ops.aten._softmax.default, (X, 2, True), "softmax(f16[2,3,4], 2, dtype=f32)"),
        (torch.ops.aten.silu_.default, (X,), "silu(f16[2,3,4], inplace=True)"),
        (torch.Tensor.relu_, (X,), "relu_(f16[2,3,4])"),
        (F.leaky_relu_, (X, 0.2), "leaky_relu_(f16[2,3,4], negative_slope=0.2)"),
    ],
)
def test_spellings(function, args, line):
    assert describe_call(*recognise(function, args)).text == line
