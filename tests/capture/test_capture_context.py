import copy
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cli_tools import opconform as command
from cli_tools import results, stored, write_kernels
from torch import nn
from torch.utils.checkpoint import checkpoint

import opconform
from opconform.language import parse_case, read_cases
from opconform.language.files import HEADER
from opconform.suites.targets import Selection, load_target


def calls(captured):
    """Without the arithmetic with which these tests prepare their inputs and their losses."""
    every = [parse_case(line).last for line in captured.cases]
    return [call for call in every if call.op not in ("mul", "pow", "sum", "copy_", "relu_")]


def test_values_widen_one_line_with_its_count_and_module(tmp_path):
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.MaxPool2d(2), nn.ELU()))
    with opconform.capture(tmp_path / "a.cases") as captured:
        for scale in (1, 3.14, 2):
            model(torch.linspace(-scale, scale, 16).view(1, 1, 4, 4)).atan()
    lines = (tmp_path / "a.cases").read_text().splitlines()
    assert lines[0] == HEADER and "# Not covered: elu (3), atan (3)" in lines
    assert lines[-1] == "max_pool2d(f32[1,1,4,4].uniform(-3.2,3.2), 2)  # 3 calls: Sequential.1.0"
    assert len(captured.cases) == 1


@pytest.mark.parametrize(
    ("view", "layout"),
    [
        (lambda x: x.contiguous(memory_format=torch.channels_last), "channels_last"),
        (lambda x: x.mT, "transposed"),
        (lambda x: x[..., ::2], "strided"),
        (lambda x: x[:1].expand(5, -1, -1, -1), "expanded"),
        (lambda x: x[:1, :2], "contiguous"),
        (lambda x: x.flatten()[1:25].view(1, 1, 4, 6), "offset"),
        (lambda x: x[..., 1:4], "strides(72,24,6,1)"),
    ],
)
def test_a_named_layout_is_preferred_to_strides(view, layout):
    with opconform.capture() as captured:
        F.avg_pool2d(view(torch.randn(2, 3, 4, 6)), 2)
    assert layout == "contiguous" == calls(captured)[0].input.layout or layout in calls(captured)[0].input.modifiers()


@pytest.mark.parametrize(
    ("values", "fill"),
    [
        (torch.tensor([1000.01, 1000.09]), "uniform(1000.01,1000.1)"),
        (torch.tensor([0.1, 0.1]), "values(0.1)"),
        (torch.tensor([-65504, 65504]).half(), "uniform(-65504,65504)"),
        (torch.tensor([torch.nan, -torch.inf, 0, 2]), "uniform(0,2)"),
        (torch.tensor([3, 9]), "ints(3,9)"),
    ],
)
def test_ranges(values, fill):
    with opconform.capture() as captured:
        F.pad(values, (1, 1))
    assert str(calls(captured)[0].input.fill) == fill


def test_autocast_gives_the_dtypes_that_ran():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4))
    with opconform.capture() as captured, torch.autocast("cpu", torch.bfloat16):
        model(torch.randn(1, 2, 5, 5)).float().square().sum().backward()
    dtypes = {call.op: [tensor.dtype for tensor in call.tensors.values()] for call in calls(captured)}
    assert dtypes == {"conv2d": ["bf16"] * 3, "group_norm": ["bf16", "f32", "f32"]}
    assert all(opconform.check(call.text, F).status.checked for call in calls(captured))


@pytest.mark.parametrize(
    "run",
    [
        lambda layer, x: layer(x),
        lambda layer, x: layer(x).relu_(),
        lambda layer, x: checkpoint(layer, x, use_reentrant=True),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    ],
)
@pytest.mark.parametrize("shape", [(1, 2, 8), (2, 8)])
def test_backward_is_written_where_it_ran(run, shape):
    layer = nn.Conv1d(2, 2, 3)
    layer.bias.requires_grad_(False)
    with opconform.capture() as captured:
        F.max_pool1d(torch.randn(shape, requires_grad=True), 2)
        run(layer, torch.randn(shape, requires_grad=True)).sum().backward()
    found = [(call.op, call.differentiated) for call in calls(captured)]
    assert found == [("max_pool1d", ()), ("conv1d", ()), ("conv1d", ("input", "weight"))]


def test_results_and_random_state_do_not_change_and_nothing_stays_patched(tmp_path):
    convolution = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Dropout())
    attention = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()

    def step():
        torch.manual_seed(0)
        model = copy.deepcopy(convolution)
        (output := model(torch.randn(2, 4, 32))).sum().backward()
        with torch.no_grad():
            return output, model[0].weight.grad, attention(output.detach()), torch.get_rng_state()

    plain, start = step(), threading.Thread.start
    with opconform.capture(tmp_path / "a.cases", save_tensors=True):
        watched = step()
    assert all(map(torch.equal, plain, watched))
    assert threading.Thread.start is start and "__call__" not in vars(nn.MultiheadAttention)


def test_threads_and_compiled_code_are_seen_also_by_an_outer_capture():
    with opconform.capture() as outer, opconform.capture() as captured:
        thread = threading.Thread(target=F.pad, args=(torch.ones(2), (1, 1)))
        thread.start()
        thread.join()
        torch.compile(nn.AvgPool1d(2))(torch.ones(1, 4))
    assert [call.op for call in calls(captured)] == ["pad", "avg_pool1d"]
    assert outer.lines == captured.lines and captured.lines[1].endswith(": AvgPool1d")


def test_an_exception_leaves_the_cases_and_the_call_that_raised_as_a_comment(tmp_path):
    model = nn.ModuleDict({"a\npad(f32[9], (1,1))": nn.ZeroPad1d(1)})
    model.forward = lambda x: next(iter(model.values()))(x)
    with pytest.raises(RuntimeError), opconform.capture(tmp_path / "a.cases") as captured:
        model(torch.ones(1, 2))
        F.pad(torch.ones(2, dtype=torch.complex64), (1, 1))
        F.pad(torch.ones(1, 2), (4, 0), "reflect")
    assert [case.id for case, _ in read_cases(tmp_path / "a.cases")] == ["pad(f32[1,2].values(1), (1,1))"]
    assert "raised RuntimeError" in captured.lines[-1] and captured.uncovered == {"pad on complex64": 1}


def test_saved_tensors_replay_a_fault_that_depends_on_data_after_a_move(tmp_path):
    x = torch.arange(12).bfloat16().view(3, 4).t().requires_grad_()
    doubled = x.detach() * 2
    with opconform.capture(tmp_path / "old" / "a.cases", save_tensors=True):
        F.pad(doubled, (1, 1))
        F.pad(x, (1, 1)).backward(torch.ones(4, 5, dtype=torch.bfloat16))
    folder = (tmp_path / "old").rename(tmp_path / "new")
    assert all(np.load(file, allow_pickle=False).dtype == np.float32 for file in (folder / "a.tensors").iterdir())

    def kernel(input, pad):
        return F.pad(input, pad) + torch.equal(input, x)

    statuses = [opconform.check(case, kernel).status for case, _ in read_cases(folder / "a.cases")]
    assert statuses == ["pass", "wrong", "wrong"]


def test_only_its_own_file_is_replaced_and_not_by_a_failure_without_cases(tmp_path):
    path = tmp_path / "a.cases"
    path.write_text("mine\n")
    with pytest.raises(opconform.UsageError, match="did not write it"):
        opconform.capture(path)
    for force in (True, False):
        with opconform.capture(path, force=force):
            F.pad(torch.ones(2), (1, int(force)))
    with pytest.raises(ZeroDivisionError), opconform.capture(path):
        raise ZeroDivisionError
    assert [case.id for case, _ in read_cases(path)] == ["pad(f32[2].values(1), (1,0))"]


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimisers_step_is_recorded(foreach):
    layer = nn.Linear(3, 2)
    layer(torch.randn(4, 3)).sum().backward()
    with opconform.capture() as captured:
        torch.optim.AdamW(layer.parameters(), foreach=foreach).step()
    assert {call.op for call in calls(captured)} >= {"mul_", "lerp_", "addcmul_", "sqrt", "addcdiv_"}
    assert not captured.uncovered and "Not recorded" not in captured.summary()


def test_autocast_leaves_the_operators_that_it_does_not_cast_as_they_were_written():
    half, wide = torch.ones(2, 2, dtype=torch.bfloat16), torch.ones(2, 2)
    with opconform.capture() as captured, torch.autocast("cpu", torch.bfloat16):
        (half + wide) @ wide
    dtypes = {call.op: [tensor.dtype for tensor in call.tensors.values()] for call in calls(captured)}
    assert dtypes == {"add": ["bf16", "f32"], "matmul": ["bf16", "bf16"]}


def test_the_verdict_on_a_capture_names_what_it_left_out(tmp_path):
    x = torch.ones(3)
    with opconform.capture(tmp_path / "a.cases"):
        F.elu(x[1:].view(2, 1).mT.to(torch.float32) + 1).atan()
    done = command(tmp_path, "run", "a.cases", "--backend", "cpu")
    assert "conforms on 1 checked case. The captured program also ran what no case covers: elu, atan." in done.stdout


def test_the_models_suite_has_each_family_forward_and_backward():
    found = {(case.last.op, case.last.grad is not None) for case, _ in load_target("models", Selection())}
    ops = ("conv1d", "conv2d", "max_pool2d", "pad", "group_norm", "interpolate")
    assert found >= {(op, backward) for op in ops for backward in (False, True)}


def test_a_run_of_a_captured_file_names_its_layers_in_the_order_in_which_they_ran(tmp_path):
    model = nn.Sequential(*(nn.Tanh() for _ in range(12)), nn.Sigmoid())
    with opconform.capture(tmp_path / "a.cases"):
        model(torch.randn(5))
    kernels = write_kernels(tmp_path, "def tanh(input):\n    return 2 * torch.tanh(input)\n")
    assert command(tmp_path, "run", "a.cases", "--backend", kernels).returncode == 1
    assert {each["op"]: each["module"] for each in results(tmp_path)} == {"tanh": "0", "sigmoid": "12"}
    assert [each["modules"] for each in stored(tmp_path, "findings.json")] == [list(map(str, range(12)))]
