"""What is particular to indexing: several right answers, indices that stay in range, and Python's subscripts."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import opconform
from opconform.backends.functions import Functions
from opconform.backends.registry import open_backend
from opconform.declaration import features
from opconform.engine.check import check_case
from opconform.engine.settings import CheckSettings
from opconform.intercept import recognise
from opconform.language import parse_case
from opconform.numerics.allowances import Allowances
from opconform.operators.indexing.casts import rounded_to_odd
from opconform.operators.invoke import invoke, torch_function

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def status(line, kernel=None):
    backend = open_backend("cpu", Allowances())
    if kernel is not None:
        backend = Functions(lambda op: kernel, backend, "kernel")
    return check_case(parse_case(line), backend, CheckSettings()).status


REPEATED = "index_put(f32[4,3], (i64[3].values(1,1,2),), f32[3,3])"


def test_any_write_to_a_repeated_index_may_win():
    assert status(REPEATED, lambda x, i, v: x.index_put((i[0].flip(0),), v.flip(0))) == "pass"
    assert status(REPEATED, lambda x, i, v: x.index_put((i[0][1:],), torch.stack((v[:2].amax(0), v[2])))) == "pass"


def test_no_other_value_may_stand_at_a_repeated_index():
    assert status(REPEATED, lambda x, i, v: x.index_put((i[0][2:],), v[2:])) == "wrong"
    assert status(REPEATED, lambda x, i, v: x.index_put((i[0][1:],), torch.stack((v[:2].mean(0), v[2])))) == "wrong"


def test_a_write_that_is_overwritten_may_get_no_gradient_but_one_write_must():
    assert status(f"grad({REPEATED})", lambda x, i, v: x.index_put((i[0][1:],), v[1:])) == "pass"
    assert status(f"grad({REPEATED})", lambda x, i, v: x.index_put(i, torch.cat((v[:2].detach(), v[2:])))) == "wrong"


def test_half_atomics_are_imprecise_and_a_lost_term_is_wrong():
    def one_by_one(x, dim, index, source):
        for at, row in zip(index, source):
            x = x.index_add(dim, at, row[None])
        return x

    assert status("index_add(f16[2,8], 0, i64[64], f16[64,8].uniform(0,1))", one_by_one) == "imprecise"
    line = "index_add(f32[2], 0, i64[1031], f32[1031].ints(1,2))"
    assert status(line, lambda x, dim, index, source: x.index_add(dim, index[1:], source[1:])) == "wrong"


def test_a_double_may_become_a_half_in_one_rounding_or_in_two():
    line = f"copy_(f16[1], f64[1].values({1 + 2**-11 + 2**-40}))"
    assert rounded_to_odd(torch.tensor([1 + 2**-11 + 2**-40], dtype=torch.float64)).half().item() == 1 + 2**-10
    found = [status(line, lambda x, src, steps=steps: x.fill_(1 + steps * 2**-10)) for steps in (0, 1, 2)]
    assert found == ["pass", "pass", "wrong"]


def test_a_cast_to_integers_is_judged_only_where_it_is_defined():
    line = "copy_(i8[3], f32[3].values(300,nan,2.7))"
    assert status(line, lambda x, src: x.copy_(src.nan_to_num(5).clamp(max=127))) == "pass"
    assert status(line, lambda x, src: x.copy_(src.round())) == "wrong"
    assert status("copy_(i8[1], f32[1].values(300))", lambda x, src: x.fill_(127)) == "undecided"


@pytest.mark.parametrize(
    "line",
    [
        "embedding(i64[2].values(3), f32[3,4])",
        "gather(f32[3], 0, i64[2].values(-1))",
        "index(f32[3], (i64[2].values(-4),))",
        "index_put(f32[3], (i64[2].values(3),), f32[2])",
        "index_add(f32[3], 0, i64[2].values(3), f32[2])",
        "index_add(i64[3], 0, i64[2], f32[2])",
        "index_select(f32[0], 0, i64[2])",
        "masked_fill(f16[3], bool[3], -1e9)",
        "cat((f8e4m3[2], f32[2]))",
    ],
)
def test_what_torch_rejects_never_reaches_the_kernel(line):
    assert status(line, lambda *args, **kwargs: pytest.fail("it ran")) == "invalid"


@pytest.mark.parametrize(
    "line",
    [
        "grad(index(f32[9,8,3], (i64[4].ints(-9,8), i32[4].values(7,-8))))",
        "grad(index(f32[9,8,3], (bool[9,8],)))",
        "grad(gather(f32[9,8], 1, i64[4,5]))",
        "grad(embedding(i64[4], f32[9,8], max_norm=1))",
        "cat((f32[0], f32[9,8], f32[9,4]), 1)",
    ],
)
def test_shrinking_keeps_a_call_valid(line):
    call = parse_case(line).last
    smaller = features.changed(call, dict.fromkeys(features.extents(call), 2))
    assert max(size for tensor in smaller.tensors.values() for size in tensor.shape) == 2
    assert status(smaller.text) == "pass"


@pytest.mark.parametrize(
    "line",
    [
        "grad(embedding(i64[4], f32[3,2], sparse=True))",
        "grad(gather(f32[3,2], 0, i64[4,2], sparse_grad=True))",
        "grad(where(bool[5,7], f16[5,7], f32[()]))",
        "grad(masked_fill(bf16[5,7], bool[5,7], f64[()]))",
        "grad(copy_(f32[9,7], bf16[7]))",
        "grad(tile(bf16[7], (3,5,2)))",
    ],
)
def test_torchs_own_steps_are_admitted(line):
    assert status(line) == "pass"


class Recognising(TorchFunctionMode):
    """Keeps what the last call was taken for."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.found = recognise(func, args, kwargs)
        if self.found:
            op, given = self.found
            written = {"input": given["input"].clone()} if op.endswith("_") else {}
            self.computed = invoke(torch_function(op, given), op, {**given, **written})
        return func(*args, **(kwargs or {}))


X = torch.arange(120.0).view(2, 3, 4, 5)
ROWS, COLUMN, MASK = torch.tensor([1, -1, 0]), torch.tensor([[0], [1]]), torch.tensor([True, False, True])
KEYS = [
    ROWS,
    [1, 0],
    (slice(None), ROWS),
    (slice(None), ROWS, COLUMN),
    (ROWS, slice(None), COLUMN),
    (..., ROWS),
    (0, None, slice(1, None), ROWS),
    (ROWS, 1, ROWS),
    (slice(None), MASK),
    (torch.tensor(1), MASK, ..., torch.tensor([4, 0])),
    X[..., 0, 0] > 30,
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_a_subscript_is_index(key):
    with Recognising() as mode:
        result = X[key]
    assert mode.found[0] == "index"
    assert torch.equal(mode.computed, result)


@pytest.mark.parametrize("key", [*KEYS, (0, slice(1, None))], ids=range(len(KEYS) + 1))
def test_an_assignment_writes_the_same_elements(key):
    x, values = X.clone(), -X[key] - 1
    with Recognising() as mode:
        x[key] = values
    assert mode.found[0] in ("index_put_", "copy_")
    assert torch.equal(mode.computed, mode.found[1]["input"])


@pytest.mark.parametrize(
    ("op", "spelled"),
    [
        ("copy_", lambda x: x.half()),
        ("copy_", lambda x: x.to("cpu", torch.int32)),
        ("copy_", lambda x: x.to(x.dtype, copy=True)),
        ("copy_", lambda x: x.type_as(ROWS)),
        ("copy_", lambda x: x.type(torch.LongTensor)),
        ("copy_", lambda x: x.mT.contiguous()),
        ("copy_", torch.clone),
        ("tile", lambda x: x.repeat(2, 1, 1, 1, 2)),
        ("tile", lambda x: x.tile((2,))),
        ("cat", lambda x: torch.concatenate([x, x], axis=-1)),
        ("cat", lambda x: torch.hstack([x, x])),
        ("where", lambda x: x.where(x > 9, 0.5)),
        ("scatter", lambda x: x.scatter(0, COLUMN[..., None, None], value=3)),
        ("gather", lambda x: x.take_along_dim(COLUMN[..., None, None], 1)),
        ("embedding", lambda x: torch.embedding(x[0, 0], COLUMN)),
        ("embedding", lambda x: F.embedding(COLUMN, x[0, 0], 1)),
    ],
)
def test_a_spelling_gives_what_its_operator_gives(op, spelled):
    with Recognising() as mode:
        result = spelled(X)
    assert mode.found[0] == op
    torch.testing.assert_close(mode.computed, result)


def test_views_and_calls_that_change_nothing_are_no_operator():
    for spelled in (lambda: X[1:, 0], X.float, X.contiguous, lambda: X.to("cpu"), lambda: X.to("meta"), X.type):
        with Recognising() as mode:
            spelled()
        assert mode.found is None


def test_a_captured_step_replays():
    table, tokens = torch.nn.Embedding(9, 4, padding_idx=0), torch.tensor([[1, 8, 0, 1]])
    with opconform.capture() as captured:
        x = torch.cat([table(tokens), table.weight[None, :2]], 1).masked_fill(torch.ones(6, 4).tril().bool(), 0)
        x[:, [0, 2]] = x[:, [1, 3]].double().float()
        x[x > 0.1] = -x[x > 0.1]
        x.repeat(2, 1, 1).sum().backward()
    cases = [parse_case(str(each)) for each in captured.cases]
    assert {"embedding", "cat", "masked_fill", "tril", "copy_", "index", "index_put_", "tile"} <= {
        each.last.op for each in cases
    }
    assert {status(each.id) for each in cases} == {"pass"}
