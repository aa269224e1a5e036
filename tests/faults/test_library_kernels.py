"""What all kernels of the library share: how they are found, `out=`, fresh results and second derivatives."""

import sys

import pytest
import torch
import torch.nn.functional as F
from derivatives import second_derivatives

from opconform import operators
from opconform.faults.library import correct_kernel, get_variant
from opconform.operators.families import import_from_families
from opconform.operators.invocation import as_kernel


def test_a_new_family_is_found_by_its_folder(tmp_path, monkeypatch):
    (tmp_path / "novel/extras").mkdir(parents=True)
    for file in ("__init__.py", "extras/__init__.py", "extras/first.py"):
        (tmp_path / "novel" / file).touch()
    monkeypatch.setattr(operators, "__path__", [*operators.__path__, str(tmp_path)])
    monkeypatch.setattr(operators, "novel", None, raising=False)
    found = [module.__name__ for module in import_from_families("extras")]
    for name in [name for name in sys.modules if name.startswith("opconform.operators.novel")]:
        del sys.modules[name]
    assert found == ["opconform.operators.novel.extras", "opconform.operators.novel.extras.first"]


def test_out_gets_the_result_and_keeps_its_gaps():
    x, buffer = torch.arange(16.0).view(1, 4, 4), torch.full((1, 2, 4), -1.0)
    out = buffer[..., ::2]
    assert get_variant("avg-pool-separable").kernels()["avg_pool2d"](x, 2, out=out) is out
    assert buffer.tolist() == [[[2.5, -1, 4.5, -1], [10.5, -1, 12.5, -1]]]


def test_out_may_be_a_tuple():
    out = torch.zeros(1, 1), torch.zeros(1, 1, dtype=torch.int64)
    correct_kernel("adaptive_max_pool1d")(torch.tensor([[1.0, 5, 2]]), 1, return_indices=True, out=out)
    assert [each.item() for each in out] == [5, 1]


def test_a_fault_may_write_out_itself():
    kernel = as_kernel("avg_pool2d", lambda call: call.out.fill_(7), {})
    assert kernel(torch.ones(1, 2, 2), 2, out=torch.zeros(1, 1, 1)).item() == 7


@pytest.mark.parametrize(
    ("name", "op", "argument"),
    [
        ("pad-gather", "pad", ()),
        ("pad-gather", "constant_pad_nd", (0, 0)),
        ("shuffle-slices", "pixel_shuffle", 1),
        ("resize-nearest-integer", "interpolate", 2),
    ],
)
def test_a_call_that_changes_nothing_still_gives_a_copy(name, op, argument):
    x = torch.ones(1, 1, 2, 2, dtype=torch.float64)
    for kernel in (get_variant(name).kernels()[op], correct_kernel(op)):
        kernel(x, argument).zero_()
        assert x.all()


@pytest.mark.parametrize("name", ["group-norm-dx-default-eps", "group-norm-eps-is-a-floor"])
def test_a_fault_of_one_pass_leaves_second_derivatives_right(name):
    x = torch.arange(12.0, dtype=torch.float64).cos().view(2, 6)
    args = {"input": x, "num_groups": 2, "weight": x[0] + 2, "eps": 0.5}
    got = second_derivatives(get_variant(name).kernels()["group_norm"], args)
    torch.testing.assert_close(got, second_derivatives(F.group_norm, args))
