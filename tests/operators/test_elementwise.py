"""What is particular to the elementwise operators: promotion, several right answers, and Python's operators."""

import itertools
import re

import numpy as np
import pytest
import torch

import opconform
from opconform.declaration.promotion import result_type
from opconform.engine.judge import Judge
from opconform.engine.referee import host_tensors, operands_of
from opconform.engine.settings import CheckSettings
from opconform.engine.verdict import Stop
from opconform.errors import CaseError
from opconform.language import parse_case
from opconform.operators.elementwise.rows import SPACES
from opconform.operators.registry import get_reference
from opconform.suites.generate import fresh_cases
from opconform.tensors.values import DTYPE_NAMES, TORCH_DTYPES


def judge(line):
    call = parse_case(line).last
    return Judge(call, operands_of(call, host_tensors(call, 0, 0)), CheckSettings())


def status(line, kernel, name="output"):
    """Of what `kernel` makes of the call's arguments."""
    judged = judge(line)
    return judged.verdict({name: kernel(*judged.operands.args.values())}).status


def test_promotion_is_torchs():
    dtypes = [dtype for name, dtype in TORCH_DTYPES.items() if not name.startswith("f8")]
    operands = [True, 2, 2.5, *(torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,)))]
    for a, b in itertools.product(operands, repeat=2):
        assert result_type(a, b) == DTYPE_NAMES[torch.result_type(a, b)]


@pytest.mark.parametrize(
    ("line", "dtype"),
    [
        ("add(i32[2], 2)", "i32"),
        ("add(i32[2], 2.0)", "f32"),
        ("mul(bool[2], True)", "bool"),
        ("sub(2, f16[2])", "f16"),
        ("mul(f16[2], f64[()])", "f16"),
        ("div(i64[2], 2)", "f32"),
        ("div(i64[2], 2, rounding_mode='floor')", "i64"),
        ("exp(u8[2])", "f32"),
        ("lt_(f16[2], 1)", "f16"),
    ],
)
def test_a_line_keeps_its_number_and_has_torchs_dtype(line, dtype):
    call = parse_case(line).last
    assert (call.text, call.results["output"].dtype) == (line, dtype)


def test_a_number_cannot_be_written():
    with pytest.raises(CaseError, match="must be a tensor"):
        parse_case("add_(2, f32[3])")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("exp_(i32[2])", "can't be cast"),
        ("lerp(f16[2], f32[2], 0.5)", "expected dtype"),
        ("div(i32[2], i32[2].values(1,0), rounding_mode='floor')", "ZeroDivisionError"),
        ("div(i32[1].values(-2147483648), -1, rounding_mode='trunc')", "does not fit"),
    ],
)
def test_what_torch_refuses_in_the_real_dtypes_is_invalid(line, reason):
    with pytest.raises(Stop) as stop:
        judge(line).verdict({})
    assert stop.value.verdict.status == "invalid"
    assert reason in stop.value.verdict.reason


def test_torch_accepts_every_generated_call():
    for case in itertools.islice(fresh_cases(0, {each.op + end for each in SPACES for end in ("", "_")}), 400):
        if max(each.numel for each in case.last.tensors.values()) < 500:
            get_reference(case.last.op).expect(operands_of(case.last, host_tensors(case.last, 0, 0)))


def as_half(number):
    return torch.tensor(number).half().item()


def test_an_addend_may_be_rounded_to_the_half_or_not():
    for number in (0.1, as_half(0.1)):
        assert status("add(f16[999], 0.1)", lambda x, *_, n=number: (x.float() + n).half()) == "pass"
    assert status("add(f16[999], 0.1)", lambda x, *_: (x.float() + 0.1001).half()).fails


def test_a_factor_must_stay_in_float32():
    assert status("mul(f16[999], 0.1)", lambda x, n: (x.float() * n).half()) == "pass"
    assert status("mul(f16[999], 0.1)", lambda x, n: (x.float() * as_half(n)).half()) == "imprecise"
    assert status("mul(f16[9].uniform(0,0.1), 100000)", lambda x, n: x * as_half(n)) == "wrong"


def test_a_number_is_compared_in_the_tensors_dtype():
    assert status("eq(f16[3].values(0.1), 0.1)", torch.eq) == "pass"
    assert status("eq(f16[3].values(0.1), 0.1)", lambda x, n: x.float() == n) == "wrong"


def test_only_a_number_excuses_a_whole_quotient_that_is_missed():
    def by_reciprocal(a, b, mode):
        return (a * (1 / torch.as_tensor(b, dtype=a.dtype))).trunc()

    assert by_reciprocal(torch.tensor(41.0), 41, None) == 0
    assert status("div(f32[1].values(41), 41, rounding_mode='trunc')", by_reciprocal) == "pass"
    assert status("div(f32[1].values(41), f32[1].values(41), rounding_mode='trunc')", by_reciprocal).fails


def test_the_root_of_minus_infinity_has_two_answers():
    line = "pow(f32[2].values(-inf,4), 0.5)"
    for first, expected in ((torch.inf, "pass"), (torch.nan, "pass"), (-torch.inf, "wrong")):
        assert status(line, lambda *_, first=first: torch.tensor([first, 2])) == expected


def test_a_result_that_overflows_must_be_infinite():
    assert status("exp(f32[2].values(1,100))", torch.exp) == "pass"
    assert status("exp(f32[2].values(1,100))", lambda x: x.exp().nan_to_num()) == "wrong"


def test_a_broadcast_gradient_may_round_its_terms_but_not_lose_one():
    judged = judge("grad(mul(f16[40,3].uniform(1,2), f16[3]), uniform(1,2))")
    terms = judged.operands.args["input"] * judged.operands.incoming["output"]
    assert judged.verdict({"other": terms.float().sum(0).half()}).status == "pass"
    assert judged.verdict({"other": terms[1:].float().sum(0).half()}).status.fails


def in_place(x, y):
    x += y
    x //= 2
    x **= 2


@pytest.mark.parametrize(
    ("program", "lines"),
    [
        (lambda x, y: 2 - x, ["sub(2, f32[2])"]),
        (lambda x, y: 2 / x, ["reciprocal(f32[2])", "mul(f32[2], 2)"]),
        (lambda x, y: 2.0**x, ["pow(2.0, f32[2])"]),
        (lambda x, y: 7 // x, ["div(7, f32[2], rounding_mode='floor')"]),
        (lambda x, y: x * np.float32(0.5), ["mul(f32[2], 0.5)"]),
        (
            lambda x, y: ~(x > 0) | (x == y),
            ["gt(f32[2], 0)", "logical_not(bool[2])", "eq(f32[2], f32[2])", "bitwise_or(bool[2], bool[2])"],
        ),
        (lambda x, y: x == None, []),  # noqa: E711
        (lambda x, y: x.clamp_max(3), ["clamp(f32[2], max=3)"]),
        (lambda x, y: torch.rsub(x, y, alpha=2), ["sub(f32[2], f32[2], alpha=2)"]),
        (lambda x, y: torch.special.expit(x.square()), ["pow(f32[2], 2)", "sigmoid(f32[2])"]),
        (in_place, ["add_(f32[2], f32[2])", "div_(f32[2], 2, rounding_mode='floor')", "pow_(f32[2], 2)"]),
    ],
)
def test_pythons_operators_are_captured(program, lines):
    x, y = torch.ones(2), torch.ones(2)
    with opconform.capture() as captured:
        program(x, y)
    assert [re.sub(r"\]\.\w+\([^)]*\)", "]", str(each)) for each in captured.cases] == lines
