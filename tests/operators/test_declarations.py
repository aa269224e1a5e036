"""Operators that users declare: what follows from a declaration, and which ones are refused."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from cli_tools import opconform as command
from cli_tools import stored

import opconform
from opconform import Exact, Steps, SumOfTerms, Ulps, UsageError, register_operator
from opconform.backends.base import Backend
from opconform.backends.functions import Functions
from opconform.declaration import (
    Computed,
    Dim,
    DtypeArgument,
    Fill,
    Independent,
    Index,
    Mask,
    Number,
    Operator,
    Output,
    Reduced,
    SameAs,
    Tensor,
    Tensors,
    elementwise,
    features,
)
from opconform.declaration.registry import OPERATORS
from opconform.engine.check import check_case
from opconform.engine.settings import CheckSettings
from opconform.errors import CaseError
from opconform.language import parse_case, read_cases
from opconform.suites.generate import generate

EXAMPLE = Path(__file__).parents[2] / "examples" / "rms_norm.py"
ROWS = {"rows": Independent(), "features": Reduced()}


def rounded_once(function):
    """A correct kernel: `function` in float32 or better."""

    def widened(value):
        if isinstance(value, tuple):
            return tuple(map(widened, value))
        return value.float() if torch.is_tensor(value) and value.dtype in (torch.half, torch.bfloat16) else value

    def kernel(*args, **kwargs):
        first = args[0][0] if isinstance(args[0], tuple) else args[0]
        result = function(*map(widened, args), **{name: widened(each) for name, each in kwargs.items()})
        return result.to(first.dtype)

    return kernel


def check(case, kernel):
    case = parse_case(case) if isinstance(case, str) else case
    return check_case(case, Functions(lambda op: kernel, Backend(), "kernels"), CheckSettings(repeat=1))


def sampled(op, kernel, step=4):
    """The results of a share of the operator's own `standard`."""
    return [check(case, kernel) for case in itertools.islice(generate("standard", [op]), 0, None, step)]


def assert_conforms(op, kernel, step=4):
    results = sampled(op, kernel, step)
    assert [(each.case, each.reason) for each in results if each.status.fails or each.status == "invalid"] == []
    assert sum(each.status == "pass" for each in results) > 0.8 * len(results) > 15


def is_caught(op, kernel):
    return any(check(case, kernel).status == "wrong" for case in generate("standard", [op]))


def test_an_elementwise_operator_takes_one_line():
    register_operator(elementwise("atan", torch="torch.atan"), bound=Ulps(4))
    assert_conforms("atan", rounded_once(torch.atan))
    assert is_caught("atan", lambda x: torch.atan(x) * (x.numel() <= 2**20))
    assert is_caught("atan", lambda x: torch.atan(x) * (x.numel() != 2**11 + 5))


def test_tensors_broadcast_and_their_gradients_are_summed():
    register_operator(elementwise("mul", ("input", "other"), torch="torch.mul"), bound=Steps())
    assert_conforms("mul", rounded_once(torch.mul))
    assert is_caught("mul", lambda a, b: a * (b if a.shape == b.shape else b.detach()) + 0 * b)


def test_a_tuple_of_tensors_and_a_dimension():
    axes = {"before": Independent(ranks=(1, 0, 2)), "along": Reduced(), "after": Independent(ranks=(1, 0))}
    axes["joined"] = Computed(lambda args, axes: sum(axes["along"]))
    params = {"tensors": Tensors("*before along *after", apart="along"), "dim": Dim("along", 0)}
    results = {"output": Output("*before joined *after")}
    register_operator(Operator("cat", params=params, results=results, axes=axes, torch="torch.cat"), bound=Exact())
    assert parse_case("cat([f32[2,3], f32[2,4]], 1)").last.output_shape == (2, 7)
    assert_conforms("cat", torch.cat)
    assert check("grad(cat((f32[2,3], f32[2,3]), 1))", lambda pair, dim: torch.cat(pair[::-1], dim)).status == "wrong"


def test_indices_stay_within_their_axis():
    params = {"input": Index("*tokens", into="vocabulary"), "weight": Tensor("vocabulary features")}
    axes = {"tokens": Independent(), "vocabulary": Reduced(), "features": Independent()}
    declared = Operator("embedding", params=params, results={"output": Output("*tokens features")}, axes=axes)
    register_operator(declared, bound=Exact())
    assert_conforms("embedding", lambda indices, weight: weight.double()[indices].clone().to(weight.dtype))


def test_a_mask_and_a_bool_result():
    params = {"input": Tensor("*all"), "mask": Mask("*all", broadcasts=True), "limit": Number(0.5)}
    declared = Operator("above", params=params, results={"output": Output("*all", "bool")}, axes={"all": Independent()})

    def above(input, mask, limit=0.5):
        return (input > limit) & mask

    register_operator(declared, above, Exact())
    assert_conforms("above", above)
    assert is_caught("above", lambda input, mask, limit=0.5: input > limit)


def test_a_dtype_as_an_argument_sets_the_results():
    params = {"input": Tensor("*rows features"), "dtype": DtypeArgument("R", ("f32", "f64"))}
    dtypes = {"T": ("f32", "f16"), "R": SameAs("T")}
    declared = Operator("total", params=params, results={"output": Output("*rows", "R")}, axes=ROWS, dtypes=dtypes)

    def total(input, dtype=None):
        return input.sum(-1, dtype=dtype)

    register_operator(declared, total, SumOfTerms(lambda input: input.shape[-1]))
    assert check("grad(total(f16[3,40], dtype=f32))", total).status == "pass"
    assert check("total(f16[3,40], dtype=f32)", lambda input, dtype: total(input)).symptom == "dtype"
    assert check("total(f16[3,40], dtype=f32)", lambda input, dtype: total(input).float()).status.fails


def largest_and_sum(input):
    return input.sum(-1), input.argmax(-1), input.exp()


@pytest.mark.parametrize("declared", [False, True])
def test_several_results_of_any_dtype_each_have_their_bound(declared):
    results = {"sum": Output("*rows"), "indices": Output("*rows", "i64"), "exp": Output("*rows features")}
    name = Operator("three", params={"input": Tensor("*rows features")}, results=results, axes=ROWS)
    register_operator(name if declared else "three", largest_and_sum, (SumOfTerms(9), Exact(), Ulps(2)))
    assert check("grad(three(f32[4,9]))", largest_and_sum).status == "pass"
    for position, name in enumerate(
        ("output", "indices", "output.exp") if declared else ("output", "output.2", "output.3")
    ):

        def spoilt(input, position=position):
            return tuple(each + (at == position) for at, each in enumerate(largest_and_sum(input)))

        assert check("three(f32[4,9])", spoilt).tensor == name
    assert check("three(f32[4,9])", lambda input: largest_and_sum(input)[:2]).symptom == "type"


def test_a_result_may_update_an_argument():
    params = {"input": Tensor("rows features"), "running": Tensor("features")}
    results = {"output": Output("rows features"), "total": Output("features", updates="running")}
    declared = Operator("tally", params=params, results=results, axes={"rows": Reduced(), "features": Independent()})

    def tally(input, running):
        running.add_(input.detach().sum(0))
        return input * 2

    register_operator(declared, tally, SumOfTerms(lambda input: len(input) + 1))
    assert check("grad(tally(f32[5,3], f32[3].strided))", tally).status == "pass"
    assert check("tally(f32[5,3], f32[3])", lambda input, running: input * 2).tensor == "output.total"


def attention(query, key, value):
    return (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value


def online_attention(query, key, value, rescale=True):
    top, total, output = torch.tensor(-torch.inf), 0, 0
    for keys, values in zip(key.split(16, -2), value.split(16, -2)):
        scores = query @ keys.mT * query.shape[-1] ** -0.5
        before, top = top, torch.maximum(top, scores.detach().amax(-1, keepdim=True))
        weights, shrink = (scores - top).exp(), (before - top).exp() if rescale else 1
        total, output = total * shrink + weights.sum(-1, keepdim=True), output * shrink + weights @ values
    return output / total


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "f64"])
def test_steps_carry_an_error_through_a_chain(dtype):
    register_operator("attention", attention, Steps())
    line = f"grad(attention({dtype}[2,7,32].normal(0,1), {dtype}[2,50,32].normal(0,1), {dtype}[2,50,8]))"
    assert check(line, rounded_once(online_attention)).status == "pass"
    assert check(line, rounded_once(lambda *args: online_attention(*args, rescale=False))).status == "wrong"
    assert check(line, rounded_once(lambda q, k, v: attention(q * 1.01, k, v))).status.fails


FORMULAS = {
    "rotary": lambda x: x * x.cos() + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * x.sin(),
    "stacked": lambda x: torch.stack(x.unbind(0), 1).mT,
    "kinked": lambda x: F.relu(x - x.mean()) + x.abs().clamp(0.25, 0.5) + x.minimum(x * x),
    "smooth": lambda x: F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + x.expm1().square().log1p(),
    "shifted": lambda x: (x - x.amax(-1, keepdim=True) + x.amin(0)) / x.var(-1, keepdim=True),
    "logarithmic": lambda x: F.log_softmax(x * 100, dim=-1) + x.logsumexp(0),
    "products": lambda x: torch.einsum("ik,jk->ij", x, x) + F.linear(x, x),
    "selected": lambda x: torch.where(x > 0, x, x * 0.1).softmax(-1).gather(-1, x.argmax(-1, keepdim=True)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_steps_follow_what_kernels_are_made_of(name):
    formula = FORMULAS[name]
    register_operator(name, formula, Steps())
    assert check(f"grad(grad({name}(f32[6,40])))", formula).status == "pass"
    assert check(f"{name}(f32[6,40])", lambda x: formula(x) * 1.0002).status.fails
    assert check(f"grad({name}(f32[6,40]))", lambda x: formula(x + (x - x.detach()) / 100)).tensor == "x"


def test_a_cast_in_the_formula_admits_that_rounding_for_wider_gradients_too():
    def formula(a, b, weight):
        return (a + b).to(a.dtype) * weight

    def kernel(a, b, weight):
        return ((a + b).float() * weight).half()

    line = "grad(scaled_sum(f16[3,8], f16[3,8], f32[8]))"
    register_operator("scaled_sum", lambda a, b, weight: (a + b) * weight, Steps())
    assert check(line, kernel).status == "imprecise"
    register_operator("scaled_sum", formula, Steps())
    assert check(line, kernel).status == "pass"


def test_a_gradient_is_judged_though_one_result_does_not_depend_on_it():
    register_operator("two", lambda x, weight: (x * weight, x + 1), (Steps(), Ulps(1)))
    line = "grad(two(f32[4], f32[4]), wrt='weight')"
    assert check(line, lambda x, weight: (x * weight, x + 1)).status == "pass"
    assert check(line, lambda x, weight: (x * (2 * weight - weight.detach()), x + 1)).tensor == "weight"


def test_a_bound_that_cannot_be_built_is_no_fault_of_the_kernel():
    with pytest.raises(UsageError, match=r"its bound cannot be built .* through atan"):
        register_operator(elementwise("bent"), lambda input: input.atan(), Steps())
    register_operator("bent", lambda input: input.atan(), Steps())
    assert check("bent(f32[9])", lambda input: input).status == "invalid"


def test_a_reference_that_computes_in_float32_is_refused():
    with pytest.raises(UsageError, match="computes it in float32"):
        register_operator(elementwise("rough"), lambda input: input.float().exp().to(input.dtype), Ulps(2))


def test_the_shrinker_keeps_data_in_its_domain_and_drops_needless_dimensions():
    params = {"input": Index("*tokens", into="vocabulary"), "weight": Tensor("vocabulary features")}
    axes = {"tokens": Independent(), "vocabulary": Reduced(), "features": Independent()}
    results = {"output": Output("*tokens features")}
    register_operator(Operator("embedding", params=params, results=results, axes=axes), bound=Exact())
    call = parse_case("embedding(i64[1,3].values(1), f32[2,4])").last
    with pytest.raises(CaseError):
        features.changed(call, {"input data": Fill("ints", (-3, 3))})
    assert features.features(features.changed(call, {"input data": None}))["input data"] is None
    assert [each.text for each in features.lower_ranks(call)] == ["embedding(i64[3].values(1), f32[2,4])"]


def test_a_users_operator_takes_the_place_of_a_built_in_one():
    register_operator("layer_norm", lambda input, gain=2: input * gain, Ulps(1))
    assert check("layer_norm(f32[3], gain=3)", lambda input, gain: input * gain).status == "pass"
    assert list(generate("standard", ["layer_norm"])) == []


def declared(**changes):
    parts = {
        "params": {"input": Tensor("*rows features"), "weight": Tensor("features"), "eps": Number(0.5)},
        "results": {"output": Output("*rows features")},
        "axes": ROWS,
    }
    return Operator("scaled", **{name: parts.get(name, {}) | changes.get(name, {}) for name in parts | changes})


def scaled(input, weight, eps=0.5):
    return (input - input.mean(-1, keepdim=True)) * weight + eps


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"params": {"weight": Tensor("feature")}}, "parameter weight: its axis feature .*did you mean features"),
        ({"params": {"weight": Tensor("*features")}}, "parameter weight: features has a star"),
        ({"params": {"weight": Tensor("features", "W")}}, "parameter weight: 'W' is neither"),
        ({"params": {"eps": Number("small")}}, "parameter eps: .*must each be a number"),
        ({"params": {"eps": Number(0.25)}}, "parameter eps: its default is 0.25, but the reference's is 0.5"),
        ({"params": {"shift": Number(0)}}, "parameter shift: the reference has no such parameter"),
        ({"params": {"weight": Tensor("*rows")}}, "the reference raises .* weight"),
        ({"results": {"output": Output("*rows")}}, "result output: its axes"),
        ({"results": {"output": Output("*rows features", "i64")}}, "result output: it is declared as i64"),
        ({"results": {"mean": Output("*rows")}}, "2 are declared, but the reference returns 1"),
        ({"axes": {"features": Independent()}}, "declared Independent, but is not"),
        ({"axes": {"*heads": Reduced()}}, r"axis \*heads: the star belongs"),
        ({"results": {"output": Tensor("*rows features")}}, r"result output: .* not Tensor\(\.\.\.\)"),
        ({"axes": {"heads": Reduced()}}, "axis heads: no parameter"),
    ],
)
def test_a_declaration_at_odds_with_itself_or_its_reference_is_refused(changes, complaint):
    with pytest.raises(UsageError, match=complaint):
        register_operator(declared(**changes), scaled, Steps())
    assert "scaled" not in OPERATORS


def test_a_declared_operator_is_captured_under_its_torch_name(tmp_path):
    register_operator(elementwise("arctangent", torch="torch.atan", has_out=True), bound=Ulps(4))
    x = torch.ones(2, 3, 4).permute(2, 0, 1)
    with opconform.capture(tmp_path / "model.cases"):
        torch.atan(x, out=torch.empty(4, 2, 3))
        F.group_norm(torch.ones(2, 4, 3, dtype=torch.half), 2, torch.ones(4))
    assert [case.id for case, _ in read_cases(tmp_path / "model.cases")] == [
        "arctangent(f32[4,2,3].permuted(1,2,0).values(1), out=f32[4,2,3])",
        "group_norm(f16[2,4,3].values(1), 2, f32[4].values(1))",
    ]


def test_the_example_conforms_and_a_fault_in_it_is_shrunk(tmp_path):
    done = command(tmp_path, "run", "--op", "rms_norm", "--backend", EXAMPLE)
    assert done.returncode == 0, done.stdout
    faulty = EXAMPLE.read_text().replace("(x * x).sum", "(x * x)[..., :256].sum")
    (tmp_path / "faulty.py").write_text(faulty)
    assert command(tmp_path, "run", "--op", "rms_norm", "--backend", "faulty.py").returncode == 1
    finding = stored(tmp_path, "findings.json")[0]
    assert finding["case"].startswith("rms_norm(f32[1,2")
    assert "features 257 or more" in finding["needs"]
    assert finding["repro"]
