"""What is particular to attention: its sizes, its tiles, the reach of its bound, and its spellings."""

import math

import pytest
import torch
import torch.nn.functional as F

import opconform
from opconform.cases.model import Case
from opconform.declaration import features
from opconform.engine.check import check_case
from opconform.engine.referee import host_tensors, operands_of
from opconform.engine.settings import CheckSettings
from opconform.errors import CaseError
from opconform.faults.backend import VariantBackend
from opconform.faults.library import get_variant
from opconform.language import parse_case
from opconform.numerics.compare import compare
from opconform.numerics.evaluation import Evaluation
from opconform.numerics.precision import precision_for
from opconform.operators.attention import tiles
from opconform.operators.registry import get_reference

OP = "scaled_dot_product_attention"
REFERENCE = get_reference(OP)


def call_of(arguments, grad=False):
    line = f"{OP}({arguments})"
    return parse_case(f"grad({line})" if grad else line).last


def operands(call):
    return operands_of(call, host_tensors(call, 0, 0))


def status(kernel, call):
    return check_case(Case((call,)), VariantBackend(get_variant(kernel)), CheckSettings()).status


@pytest.mark.parametrize(
    "arguments",
    [
        "f64[2,6,40,4], f64[2,3,21,4], f64[2,2,21,5], is_causal=True, enable_gqa=True",
        "f64[2,4,35,4], f64[1,2,50,4], f64[1,2,50,4], f64[4,1,50], scale=-2, enable_gqa=True",
        "f64[33,4], f64[3,9,4], f64[2,3,9,4], bool[33,1]",
    ],
)
def test_tiles_add_up_to_torchs_formula_and_to_one_bound(arguments, monkeypatch):
    given, precision = operands(call_of(arguments, grad=True)), precision_for(torch.float32)
    whole = REFERENCE.expect(given)
    monkeypatch.setattr(tiles, "TILE", 1)
    plain = Evaluation(REFERENCE.operator, REFERENCE.results, given.args, given.incoming, given.wrt, torch.float64)
    for name, expected in REFERENCE.expect(given).items():
        torch.testing.assert_close(expected.exact, plain.results[name], rtol=1e-12, atol=1e-12)
        torch.testing.assert_close(expected.error(precision), whole[name].error(precision), rtol=0.3, atol=1e-30)


def test_a_tile_does_not_grow_with_the_queries():
    query, key = torch.zeros(1, 2, 20_000, 1), torch.zeros(1, 2, 5000, 1)
    args = REFERENCE.operator.bind((query, key, key), {})
    tile = next(iter(tiles.Tiling(args, None, query.shape, skips_keys=True)))
    assert tile.scores.numel() <= 16 * 5000


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("queries", [1, 64])
def test_one_lost_key_in_1025_shows_in_bfloat16_though_half_probabilities_pass(queries, grad):
    call = call_of(f"bf16[1,2,{queries},64], bf16[1,2,1025,64], bf16[1,2,1025,64]", grad)
    assert status("flash-attention", call) == "pass"
    assert status("attention-bfloat16-loses-last-key", call).fails


def test_roundings_that_lean_one_way_pass():
    call = call_of(
        "bf16[1,1,2,1].values(1), bf16[1,1,4000,1].values(0,-0.0059), bf16[1,1,4000,8].values(*[1]*8,*[-0.5]*8)"
    )
    assert status("flash-attention", call) == status("attention-half-softmax", call) == "pass"


def test_a_nan_value_must_reach_the_rows_that_see_it_and_may_reach_the_others():
    line = "f32[1,2,3,2], f32[1,2,3,2], f32[1,2,3,2].values(1,2,3,4,nan,5,1,2,3,4,6,5), is_causal=True"
    expected = REFERENCE.expect(operands(call_of(line)))["output"]

    def passes(place, value):
        got = expected.exact.float()
        got[place] = value
        return compare(got, expected, precision_for(torch.float32)).mismatch is None

    assert passes((0, 0, 0, 0), math.nan)
    assert not passes((0, 0, 2, 0), 1.0)
    assert not passes((0, 0, 0, 0), 9.0)
    assert not passes((0, 0, 2, 1), math.nan)
    assert not passes((0, 1, 2, 0), math.nan)


def test_dropout_is_refused():
    with pytest.raises(CaseError, match="only dropout_p=0 can be judged"):
        call_of("f32[2,4], f32[3,4], f32[3,4], dropout_p=0.1")


@pytest.mark.parametrize(
    "arguments",
    [
        "f32[1,1,2,4], f32[1,1,3,4], f32[1,1,900,4]",
        "f32[1,1,2,4], f32[1,1,3,4], f32[1,1,3,4], bool[2,3], is_causal=True",
        "f32[1,1,2,4], f32[1,1,3,4], f32[1,1,3,4], f16[2,3]",
        "f32[1,2,2,4], f32[1,0,3,4], f32[1,0,3,4], enable_gqa=True",
    ],
)
def test_arguments_that_do_not_fit_are_invalid(arguments):
    assert status("flash-attention", call_of(arguments)) == "invalid"


def test_groups_broadcasts_and_equal_sizes_survive_shrinking():
    call = call_of("f16[2,6,5,8], f16[1,2,7,8], f16[1,2,7,8], bool[2,1,1,7], enable_gqa=True")
    smaller = features.changed(call, {"heads": 1, "group": 2, "keys": 3, "head size": 4, "batch": 3})
    assert smaller == call_of("f16[3,2,5,4], f16[1,1,3,4], f16[1,1,3,4], bool[3,1,1,3], enable_gqa=True")


def test_modules_and_fused_kernels_are_captured(tmp_path):
    x, heads = torch.rand(5, 2, 8), torch.rand(1, 4, 3, 8)
    with opconform.capture(tmp_path / "seen.cases"):
        torch.nn.MultiheadAttention(8, 2)(x, x, x, need_weights=False)
        F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], is_causal=True, enable_gqa=True)
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(heads, heads, heads, scale=0.5)
    lines = [line for line in (tmp_path / "seen.cases").read_text().splitlines() if f"{OP}(" in line]
    for mark in ("f32[2,2,5,4]", "is_causal=True, enable_gqa=True", "scale=0.5"):
        assert any(mark in line for line in lines), lines
