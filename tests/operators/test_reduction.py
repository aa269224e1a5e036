"""What is particular to the reductions: how dims are read, several right answers, and torch's other spellings."""

import pytest
import torch

from opconform import check
from opconform.declaration import features
from opconform.engine.judge import Judge
from opconform.engine.referee import host_tensors, operands_of
from opconform.engine.settings import CheckSettings
from opconform.faults.backend import VariantBackend
from opconform.faults.library import get_variant
from opconform.intercept import describe_call, recognise
from opconform.language import parse_case
from opconform.operators import blocks

X = torch.zeros(2, 3)


def judge_of(line, *, large=False):
    call = parse_case(line).last
    return Judge(call, operands_of(call, host_tensors(call, 0, 0)), CheckSettings(), large=large)


def blamed(judge, **results):
    """The result that is wrong, or None."""
    verdict = judge.verdict({name: torch.as_tensor(each) for name, each in results.items()})
    assert verdict.status in ("pass", "wrong")
    return verdict.tensor


@pytest.mark.parametrize(
    ("line", "canonical"),
    [
        ("var(f32[2,3], 1, False, True)", "var(f32[2,3], dim=1, correction=0, keepdim=True)"),
        ("var(f32[2,3], False)", "var(f32[2,3], correction=0)"),
        ("var(f32[2,3], unbiased=True)", "var(f32[2,3])"),
        ("sum(f32[2,3], axis=[1], keepdims=True)", "sum(f32[2,3], dim=1, keepdim=True)"),
        ("sort(f32[3], stable=None)", "sort(f32[3])"),
    ],
)
def test_torchs_spellings_of_the_arguments_have_one_line(line, canonical):
    assert parse_case(line).id == canonical


@pytest.mark.parametrize(
    "line",
    [
        "sum(f32[2,3], 2)",
        "amax(f32[2,3], (1,-1))",
        "amax(f32[2,0], 1)",
        "mean(i32[3])",
        "argmax(i32[0])",
        "topk(f32[3], 4)",
        "vector_norm(f32[3], dtype=f16)",
        "cumsum_(f32[3], 0, dtype=f16)",
    ],
)
def test_what_torch_rejects_is_invalid(line):
    assert check(line, "cpu").status == "invalid"


@pytest.mark.parametrize(
    "line", ["sum(f32[2,3], keepdim=True)", "sum(f32[2], out=f32[()])", "argsort(f32[2], out=i64[2])"]
)
def test_defaults_are_passed_where_torch_needs_them(line):
    assert check(line, "cpu").status == "pass"


def test_a_dimension_of_size_1_goes_without_moving_the_others():
    call = parse_case("sum(f32[2,1,3,1,5], (-5,3,4))").last
    assert list(map(str, features.lower_ranks(call))) == [
        "sum(f32[2,3,1,5], dim=(-4,2,3))",
        "sum(f32[2,1,3,5], dim=(-4,3))",
    ]


@pytest.mark.parametrize(
    ("stable", "indices", "wrong"),
    [
        (False, [1, 0, 2], None),
        (False, [1, 2, 0], None),
        (False, [1, 0, 0], "indices"),
        (False, [0, 1, 2], "indices"),
        (False, [1, 0, 3], "indices"),
        (False, [1, 0, -1], "indices"),
        (True, [1, 0, 2], None),
        (True, [1, 2, 0], "indices"),
    ],
)
def test_only_a_stable_sort_has_one_order_of_ties(stable, indices, wrong):
    judge = judge_of(f"sort(f32[3].values(5,1,5), stable={stable})")
    assert blamed(judge, output=[1.0, 5, 5], indices=indices) == wrong


@pytest.mark.parametrize(
    ("values", "indices", "wrong"),
    [
        ([7.0, 5], [1, 0], None),
        ([5.0, 7], [3, 1], None),
        ([7.0, 5], [3, 1], "output"),
        ([5.0, 7], [2, 1], "indices"),
        ([7.0, 7], [1, 1], "output"),
    ],
)
def test_an_unsorted_topk_may_take_any_order_that_its_indices_share(values, indices, wrong):
    assert blamed(judge_of("topk(f32[4].values(5,7,1,5), 2, sorted=False)"), output=values, indices=indices) == wrong


@pytest.mark.parametrize("large", [False, True])
def test_the_gradient_follows_the_kernels_own_indices(large, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 2)
    judge = judge_of("grad(topk(f32[2,2].values(3), 1), values(1,2))", large=large)
    for chosen in (0, 1):
        results = {"output": [[3.0], [3.0]], "indices": [[0], [chosen]]}
        gradients = [[[1.0, 0], [2, 0]], [[1.0, 0], [0, 2]]]
        assert blamed(judge, **results, input=gradients[chosen]) is None
        assert blamed(judge, **results, input=gradients[1 - chosen]) == "input"


def test_one_lost_term_shows_in_a_long_sum_of_whole_numbers():
    judge = judge_of("sum(f32[300000].values(3))")
    assert (blamed(judge, output=900000.0), blamed(judge, output=899997.0)) == (None, "output")


def test_a_narrower_dtype_may_round_the_input_first_or_not():
    judge = judge_of("sum(f32[2].values(1.00048828125,-1), dtype=f16)")
    verdicts = [judge.verdict({"output": torch.tensor(each).half()}).status for each in (0, 2**-11, 2**-3)]
    assert verdicts == ["pass", "pass", "wrong"]


def test_masked_slices_of_logsumexp_are_judged():
    judge = judge_of("logsumexp(f32[2,2].values(-inf,-inf,-inf,1), 1)")
    assert (blamed(judge, output=[-torch.inf, 1]), blamed(judge, output=[torch.nan, 1])) == (None, "output")


@pytest.mark.parametrize(
    ("kernel", "status"), [("var-welford", "pass"), ("var-two-passes", "pass"), ("var-in-one-pass", "wrong")]
)
def test_a_high_mean_parts_the_variances(kernel, status):
    assert check("var(f32[3,256].normal(1000,0.5), 1)", VariantBackend(get_variant(kernel))).status == status


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "line"),
    [
        (torch.max, (), {}, "amax(f32[2,3])"),
        (torch.Tensor.min, (), {}, "amin(f32[2,3])"),
        (torch.max, (1,), {}, None),
        (torch.norm, (), {"p": "fro", "out": None}, "vector_norm(f32[2,3])"),
        (torch.Tensor.norm, (1, -1), {}, "vector_norm(f32[2,3], ord=1, dim=-1)"),
        (torch.norm, ("nuc",), {}, None),
        (torch.linalg.norm, (3, 0), {}, "vector_norm(f32[2,3], ord=3, dim=0)"),
        (torch.linalg.norm, (2,), {}, None),
        (torch.ops.aten.linalg_vector_norm.default, (2.0, [1], True), {}, "vector_norm(f32[2,3], dim=1, keepdim=True)"),
        (torch.special.logsumexp, (1,), {}, "logsumexp(f32[2,3], 1)"),
        (torch.ops.aten.var.correction, ([0],), {"correction": None}, "var(f32[2,3], dim=0)"),
        (torch.Tensor.sum, (), {"dtype": torch.int32}, "sum(f32[2,3], dtype=i32)"),
        (torch.std, (), {}, None),
    ],
)
def test_other_spellings(function, args, kwargs, line):
    found = recognise(function, (X, *args), kwargs)
    assert (found and describe_call(*found).text) == line


@pytest.mark.parametrize(("op", "order"), [("var", ""), ("vector_norm", ", ord=2")])
def test_a_running_sum_may_lose_every_small_term_that_follows_a_large_one(op, order):
    values = torch.tensor([4096.0, -4096.0, *[1.4, -1.4] * 200])  # 1.96 is just under half a step of 2 * 4096**2
    judge = judge_of(f"{op}(f32[402].values({','.join(map(str, values.tolist()))}){order})")
    total = sum(values.square(), torch.zeros(()))
    assert total == 2 * 4096**2
    right = total / 401 if op == "var" else total.sqrt()
    assert blamed(judge, output=right) is None
    assert blamed(judge, output=right * 0.9999) == "output"
