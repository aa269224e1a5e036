"""What is particular to the losses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opconform
from opconform.declaration import features
from opconform.engine.check import check_case
from opconform.engine.judge import Judge
from opconform.engine.referee import host_tensors, operands_of
from opconform.engine.settings import CheckSettings
from opconform.faults.backend import VariantBackend
from opconform.language import parse_case
from opconform.operators.loss import bounds
from opconform.operators.tricks import wrong_gradient
from opconform.operators.variants import Variant

BINARY = "binary_cross_entropy_with_logits"


def check(line, kernel=lambda call: call.correct()):
    case = parse_case(line)
    return check_case(case, VariantBackend(Variant("test", "", (case.last.op,), kernel)), CheckSettings())


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_each_class_of_a_large_vocabulary_has_its_own_bound(dtype):
    def without_one_class(right, _):
        right[0, 17] = 0
        return right

    line = f"grad(cross_entropy({dtype}[2,32000], i64[2].values(5)), values(1))"
    result = check(line, lambda call: wrong_gradient(call, "input", without_one_class, when=True))
    assert (result.status, result.tensor, result.wrong) == ("wrong", "input", 1)


def test_a_stored_log_softmax_is_right_but_a_sum_in_half_is_not():
    def in_steps(call):
        logs = call.input.float().log_softmax(1).to(call.input.dtype)
        return F.nll_loss(logs.float(), call.target, reduction="none").to(call.input.dtype)

    def summed_in_half(call):
        return (call.input.exp().sum(1).log() - call.input[:, 1]).to(call.input.dtype)

    line = "cross_entropy(bf16[40,2].values(0,4,1,3.5,-1,2), i64[40].values(1), reduction='none')"
    assert check(line, in_steps).status == "pass"
    assert check(line, summed_in_half).status.fails


def test_the_mean_of_ignored_samples_is_nan_and_their_gradient_zero():
    line = "grad(cross_entropy(f32[2,3], i64[2].values(-100)))"
    assert check(line).status == "pass"
    assert check(line, lambda call: call.correct(reduction="sum")).status == "wrong"


def test_an_ignored_nan_may_have_a_gradient_of_nan_or_zero():
    line = "grad(cross_entropy(f32[2,2].values(nan,1,2,3), i64[2].values(-100,0)))"

    def filled(value):
        return lambda call: wrong_gradient(call, "input", lambda right, _: right.nan_to_num(value), when=True)

    assert [check(line, filled(value)).status for value in (torch.nan, 0, 1)] == ["pass", "pass", "wrong"]


@pytest.mark.parametrize(("value", "status"), [(torch.nan, "pass"), (0, "pass"), (1, "wrong")])
def test_a_certain_and_right_logit_gives_nan_or_the_limit(value, status):
    line = f"{BINARY}(f32[2].values(inf,1), f32[2].values(1), reduction='none')"
    assert check(line, lambda call: call.correct().nan_to_num(value)).status == status


def test_a_masked_target_has_a_positive_infinite_loss():
    line = "cross_entropy(f32[1,2].values(-inf,1), i64[1].values(0))"
    assert [check(line, kernel).status for kernel in (lambda c: c.correct(), lambda c: -c.correct())] == [
        "pass",
        "wrong",
    ]


@pytest.mark.parametrize(
    ("flags", "reduction"), [("reduce=False", "none"), ("size_average=False", "sum"), ("reduce=True", "mean")]
)
def test_the_deprecated_flags_are_spelled_as_a_reduction(flags, reduction):
    assert parse_case(f"mse_loss(f32[2], f32[2], {flags})") == parse_case(
        f"mse_loss(f32[2], f32[2], reduction={reduction!r})"
    )


@pytest.mark.parametrize("target", ["values(3)", "values(-1)", "ints(-100,2)"])
def test_a_class_out_of_range_is_invalid(target):
    assert check(f"nll_loss(f32[9,3], i64[9].{target})").status == "invalid"


def test_fewer_classes_keep_the_targets_valid_and_the_ignored_ones_ignored():
    call = parse_case("nll_loss(f32[3,9], i64[3].values(8,255,1), f32[9], ignore_index=255)").last
    assert (
        features.changed(call, {"classes": 4}).text
        == "nll_loss(f32[3,4], i64[3].values(3,255,1), f32[4], ignore_index=255)"
    )
    call = parse_case("cross_entropy(f32[3,9], f32[3,9])").last
    assert features.changed(call, {"classes": 4}).text == "cross_entropy(f32[3,4], f32[3,4])"


@pytest.mark.parametrize(
    "line",
    [
        "cross_entropy(f32[5,3,2], i64[5,2].values(0,-100,2), f32[3].uniform(1,2), label_smoothing=0.1)",
        "cross_entropy(f32[5,3], f32[5,3].uniform(0,1))",
        "mse_loss(f32[5,3], f32[3], weight=f32[5,3].uniform(1,2))",
        f"{BINARY}(f32[5,3], f32[5,3].uniform(0,1), f32[5,1], reduction='sum')",
    ],
)
def test_blocks_add_up_to_the_whole(line, monkeypatch):
    monkeypatch.setattr(bounds, "BLOCK", 4)
    call = parse_case(f"grad({line})").last
    operands = operands_of(call, host_tensors(call, 0, 0))
    judge = Judge(call, operands, CheckSettings(), large=True)
    results = {name: each.exact.float() for name, each in judge.reference.expect(operands).items()}
    assert len(list(judge.reference.blocks(operands, ()))) > 2
    assert judge.verdict(results).status == "pass"
    for name, right in results.items():
        assert judge.verdict({**results, name: right * 1.001}).tensor == name


def test_modules_are_captured_and_replayed():
    x, classes = torch.randn(4, 5, requires_grad=True), torch.tensor([1, -100, 4, 0])
    with opconform.capture() as captured:
        for loss in (nn.CrossEntropyLoss(label_smoothing=0.1), nn.NLLLoss()):
            loss(x, classes).backward()
        for loss in (nn.MSELoss(), nn.BCEWithLogitsLoss(pos_weight=torch.full((5,), 2.0))):
            loss(x, torch.rand(4, 5)).backward()
    ops = {"cross_entropy", "nll_loss", "mse_loss", BINARY}
    cases = [case for case in map(parse_case, map(str, captured.cases)) if case.last.op in ops]
    assert {case.last.op for case in cases} == ops
    assert {check(case.id).status for case in cases} == {"pass"}
