"""What is particular to the products of matrices."""

import pytest
import torch
import torch.nn.functional as F

from opconform.engine.judge import Judge
from opconform.engine.referee import host_tensors, operands_of
from opconform.engine.settings import CheckSettings
from opconform.intercept import describe_call, recognise
from opconform.language import parse_case
from opconform.numerics.allowances import Allowances
from opconform.operators.tricks import as_tf32


def status(line, kernel, allow=()):
    """`kernel` takes the call's tensors, then any incoming gradient, and gives results by name or the output."""
    call = parse_case(line).last
    operands = operands_of(call, host_tensors(call, 0, 0))
    results = kernel(*operands.every_tensor())
    judge = Judge(call, operands, CheckSettings(allow=Allowances.parse(allow)))
    return judge.verdict(results if isinstance(results, dict) else {"output": results}).status


def test_whole_numbers_show_one_lost_term_even_under_tf32():
    line = "mm(f32[2,50000].ints(1,3), f32[50000,2].ints(1,3))"
    assert status(line, torch.mm) == "pass"
    assert status(line, lambda a, b: a[:, 1:] @ b[1:], ["tf32"]) == "wrong"


@pytest.mark.parametrize("terms", [1, 64, 600])
def test_tf32_needs_its_allowance(terms):
    def kernel(a, b):
        return as_tf32(a) @ as_tf32(b)

    line = f"mm(f32[32,{terms}], f32[{terms},32])"
    assert (status(line, kernel), status(line, kernel, ["tf32"])) == ("imprecise", "pass")


def test_a_bias_may_follow_the_rounding_but_alpha_alone_may_not():
    def rounded(a, b):
        return (a.float() @ b.float()).half()

    assert status("linear(f16[16,40], f16[16,40], f16[16])", lambda x, w, b: rounded(x, w.T) + b) == "pass"
    line = "addmm(f16[1], f16[16,40], f16[40,16], beta=0, alpha=0.3)"
    assert status(line, lambda c, a, b: rounded(a, b) * 0.3) == "imprecise"


def test_autograd_may_round_before_it_scales_or_sums():
    def scaled(c, a, b, g):
        return {"mat1": (g.float() @ b.float().T).half() * 0.3, "input": (g * 0.7).float().sum(0).half()}

    def summed(a, b, g):
        return {"other": (a.float().mT @ g.float()).half().float().sum(0, keepdim=True).half()}

    assert status("grad(addmm(f16[16], f16[16,40], f16[40,16], beta=0.7, alpha=0.3))", scaled) == "pass"
    assert status("grad(matmul(f16[9,8,16], f16[1,16,8]))", summed) == "pass"


def test_a_beta_of_zero_must_drop_nan_and_an_alpha_of_zero_may():
    line = "addmm(f32[4].values(nan), f32[3,5], f32[5,4], beta=0)"
    assert status(line, lambda c, a, b: a @ b) == "pass"
    assert status(line, lambda c, a, b: a @ b + 0 * c) == "wrong"
    line = "addmm(f32[3,4], f32[3,5].spikes(nan), f32[5,4], alpha=0)"
    assert status(line, lambda c, a, b: c.clone()) == status(line, lambda c, a, b: c + 0 * (a @ b)) == "pass"
    assert status(line, lambda c, a, b: c * torch.nan) == "wrong"


def test_an_infinity_keeps_its_sign_and_excuses_no_other_row():
    line = "mm(f32[3,5].spikes(inf), f32[5,4])"
    assert status(line, torch.mm) == "pass"
    for spoil in (lambda y: y.where(y.isfinite(), -y), lambda y: y.where(y.isfinite(), torch.nan), lambda y: y * 1.001):
        assert status(line, lambda a, b, spoil=spoil: spoil(a @ b)) == "wrong"


def test_without_terms_the_gradient_of_the_bias_is_still_a_sum():
    line = "grad(linear(f32[300,0], f32[40,0], f32[40]))"
    assert status(line, lambda x, w, b, g: {"bias": sum(g)}) == "pass"
    assert status(line, lambda x, w, b, g: {"bias": sum(g[1:])}) == "wrong"


def test_fold_keeps_a_nan_to_its_own_pixel():
    line = "fold(f32[1,4,9].spikes(nan), 4, 2)"
    assert status(line, lambda x: F.fold(x, 4, 2)) == "pass"
    assert status(line, lambda x: F.fold(x.nan_to_num(), 4, 2)) == "wrong"
    assert status(line, lambda x: F.fold(x + 0 * x.sum(1), 4, 2)) == "wrong"


@pytest.mark.parametrize("left", [(), (4,), (1,), (3, 4), (3, 1), (2, 3, 4), (1, 1, 4), (5, 1, 3, 4), (0, 3, 4)])
@pytest.mark.parametrize("right", [(4,), (1,), (4, 2), (1, 2), (2, 4, 1), (3, 4, 2), (1, 2, 4, 3)])
def test_matmul_has_torchs_shapes(left, right):
    try:
        shape = tuple((torch.ones(left) @ torch.ones(right)).shape)
    except RuntimeError:
        shape = None
    assert describe_call("matmul", {"input": torch.ones(left), "other": torch.ones(right)}).output_shape == shape


A, B, V, IMAGE = torch.ones(3, 4), torch.ones(4, 3), torch.ones(4), torch.ones(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("function", "args", "line"),
    [
        (torch.Tensor.__matmul__, (A, B), "matmul(f32[3,4], f32[4,3])"),
        (torch.Tensor.__rmatmul__, (A, B), "matmul(f32[4,3], f32[3,4])"),
        (torch.linalg.matmul, (A, B), "matmul(f32[3,4], f32[4,3])"),
        (torch.mv, (A, V), "matmul(f32[3,4], f32[4])"),
        (torch.Tensor.dot, (V, V), "matmul(f32[4], f32[4])"),
        (torch.inner, (A, A), "linear(f32[3,4], f32[3,4])"),
        (torch.Tensor.addmm_, (A @ B, 3, -2, A, B), "addmm_(f32[3,3], f32[3,4], f32[4,3], beta=3, alpha=-2)"),
        (
            torch.ops.aten.im2col.default,
            (IMAGE, [2, 2], [1, 1], [0, 0], [2, 2]),
            "unfold(f32[1,2,4,4], (2,2), stride=2)",
        ),
        (torch.mv, (A, B), None),
        (torch.Tensor.unfold, (IMAGE, 2, 2, 1), None),
        (torch.ops.aten.unfold.default, (IMAGE, 2, 2, 1), None),
    ],
)
def test_spellings(function, args, line):
    found = recognise(function, args)
    assert (found and describe_call(*found).text) == line
