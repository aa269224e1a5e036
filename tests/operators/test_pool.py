"""What is particular to power-average pooling and to unpooling."""

import pytest
import torch

from opconform.declaration import features
from opconform.engine.referee import host_tensors, operands_of
from opconform.intercept import describe_call, recognise
from opconform.language import parse_case
from opconform.numerics.compare import compare
from opconform.numerics.precision import precision_for
from opconform.operators.registry import get_reference


def passes(line, name, values):
    call = parse_case(line).last
    expected = get_reference(call.op).expect(operands_of(call, host_tensors(call, 0, 0)))[name]
    got = torch.tensor([values], dtype=torch.float32)
    return compare(got, expected, precision_for(torch.float32)).mismatch is None


REPEATED = "grad(max_unpool1d(f32[1,3].values(1,2,4), i64[1,3].values(0,0,2), 1), values(3,5,7))"
TIED = "grad(lp_pool1d(f32[1,3].values(2,-2,1), inf, 3), values(1))"
CANCELLING = "grad(lp_pool1d(f32[1,4].values(1,-1,1,1), 1, 2), values(1))"


@pytest.mark.parametrize(
    ("line", "name", "right", "wrong"),
    [
        (REPEATED, "output", [(1, 0, 4), (2, 0, 4)], [(3, 0, 4), (0, 0, 4), (4, 0, 4), (1, 2, 4)]),
        (REPEATED, "input", [(3, 3, 7), (3, 0, 7), (0, 3, 7)], [(0, 0, 7), (3, 3, 0), (1.5, 1.5, 7)]),
        (TIED, "input", [(1, 0, 0), (0, -1, 0), (0.5, -0.5, 0)], [(0, 1, 0), (1, -1, 0), (0, 0, 1)]),
        (CANCELLING, "input", [(0, 0, 1, 1), (1, 1, 1, 1)], [(0, 0, 0, 0), (3, 3, 1, 1)]),
        ("grad(lp_pool1d(f32[1,2].values(0), 2, 2))", "input", [(0, 0)], [(torch.nan, 0), (0.5, 0.5)]),
        ("lp_pool1d(f32[1,4].values(-1,-2,0,2), 3, 2)", "output", [(torch.nan, 2)], [(-2.08, 2), (torch.nan, 2.001)]),
    ],
)
def test_the_right_answers(line, name, right, wrong):
    assert all(passes(line, name, each) for each in right)
    assert not any(passes(line, name, each) for each in wrong)


def test_indices_stay_in_the_output_while_a_case_shrinks():
    call = parse_case("max_unpool2d(f32[1,4,4], i64[1,4,4], 3, output_size=(13,11))").last
    smaller = features.changed(call, {"height": 1, "width": 2})
    assert smaller.text == "max_unpool2d(f32[1,1,2], i64[1,1,2].ints(0,19), 3, output_size=(4,5))"
    narrower = features.changed(smaller, {"kernel_size": 1, "output_size": None})
    assert narrower.text == "max_unpool2d(f32[1,1,2], i64[1,1,2].ints(0,1), 1)"


@pytest.mark.parametrize("size", [(8, 10), (9, 7), (1, 2), (4, 31)])
def test_the_unpooling_kernel_is_recognised_with_any_output_size(size):
    args = (torch.rand(2, 4, 5), torch.zeros(2, 4, 5, dtype=torch.int64), size)
    assert describe_call(*recognise(torch.ops.aten.max_unpool2d.default, args)).output_shape == (2, *size)
