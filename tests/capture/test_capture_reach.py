"""Calls that no function mode sees as they run: each is recorded as it ran, or the user is told."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode

import opconform
from opconform.language import parse_case

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def ones(*shape):
    return torch.ones(shape, requires_grad=True)


def kinds(captured):
    """Without the arithmetic with which these tests prepare their inputs and their losses."""
    calls = [parse_case(line).last for line in captured.cases]
    return [(call.op, call.differentiated) for call in calls if call.op not in ("mul", "sum")]


@pytest.mark.parametrize("prepare", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(1, 2, 4))])
def test_torchscript_is_recorded_with_its_backward_and_computes_the_same(prepare):
    layers = nn.Conv1d(2, 4, 1), nn.ELU(inplace=True), nn.GroupNorm(2, 4), nn.Softshrink()
    model, x = prepare(nn.Sequential(*layers)), torch.randn(1, 2, 4)
    with opconform.capture() as captured:
        (output := model(x)).sum().backward()
    assert torch.equal(output, model(x))
    assert kinds(captured) == [
        *[("conv1d", ()), ("conv1d", ("weight", "bias"))],
        *[("group_norm", ()), ("group_norm", ("input", "weight", "bias"))],
    ]
    assert captured.lines[0].endswith("# 1 call: Sequential") and captured.uncovered["elu"] == 1


def test_vmap_gives_the_batched_call_that_ran():
    with opconform.capture() as captured:
        torch.vmap(F.conv1d)(ones(3, 1, 2, 4), ones(3, 1, 2, 1)).sum().backward()
    call = "conv1d(f32[1,6,4].values(1), f32[3,2,1].values(1), groups=3)"
    assert captured.cases[:2] == [call, f"grad({call}, broadcast.values(1))"]


@pytest.mark.parametrize(
    ("run", "op"),
    [
        (lambda x: 2 / x, "reciprocal"),
        (lambda x: F.local_response_norm(x, 2), "avg_pool3d"),
        (lambda x: torch.stft(x.flatten(), 8, window=torch.ones(8), return_complex=True), "pad"),
        (lambda x: torch.native_group_norm(x, None, None, 1, 2, 16, 2, 1e-5), "group_norm"),
    ],
)
def test_operators_inside_torchs_own_functions(run, op):
    with opconform.capture() as captured:
        run(torch.ones(1, 2, 4, 4))
    assert (op, ()) in kinds(captured)


@pytest.mark.parametrize(
    ("run", "wrt"),
    [
        (lambda f, x, w: torch.autograd.grad(f(x, w), x), ("input",)),
        (lambda f, x, w: torch.autograd.grad(f(x * 2, w), w), ("weight",)),
        (lambda f, x, w: f(x, w * 2).backward(inputs=[w]), ("weight",)),
        (lambda f, x, w: torch.autograd.grad(f(x, w), [x, w]), ("input", "weight")),
        (lambda f, x, w: torch.func.grad(f)(x, w), ("input",)),
    ],
)
def test_wrt_names_the_gradients_that_were_computed(run, wrt):
    with opconform.capture() as captured:
        run(lambda x, w: F.conv1d(x, w).sum(), ones(2, 3), ones(1, 2, 1))
    assert kinds(captured) == [("conv1d", ()), ("conv1d", wrt)]


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.functionalize, torch.vmap])
def test_the_real_tensors_are_saved_under_a_transform(tmp_path, transform):
    x = torch.randn(2, 3)
    with opconform.capture(tmp_path / "a.cases", save_tensors=True) as captured:
        transform(lambda x: F.pad(x * 2, (1, 1)).sum())(x)
    saved = np.load(tmp_path / next(line for line in captured.cases if "pad" in line.partition("(")[0]).split("'")[1])
    assert np.array_equal(saved, x * 2) and "Not recorded" not in captured.summary()


def test_fx_traces_the_same_graph():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(4, 2)

        def forward(self, x):
            return F.pad(self.attention(x, x, x)[0], (1, x.shape[0]))

    with opconform.capture() as captured:
        traced = torch.fx.symbolic_trace(Model())
    assert traced.code == torch.fx.symbolic_trace(Model()).code and "Not recorded" not in captured.summary()


def test_a_call_that_raises_under_autocast_is_a_comment():
    with opconform.capture() as captured, torch.autocast("cpu"), pytest.raises(RuntimeError):
        F.conv1d(ones(2, 3), ones(1, 3, 1))
    assert captured.lines[0].startswith("# conv1d(") and not captured.cases


def on_fake_tensors():
    with FakeTensorMode():
        F.pad(torch.ones(2), (1, 1))


def pooled(x):
    return F.avg_pool1d(x, 2).sum()


@pytest.mark.parametrize(
    ("run", "told"),
    [
        (lambda: torch.vmap(torch.func.grad(pooled))(torch.ones(2, 1, 4)), "avg_pool1d backward"),
        (lambda: torch.func.jacrev(pooled)(torch.ones(1, 4)), "avg_pool1d backward"),
        (lambda: torch.ops.higher_order.cond(True, pooled, pooled, (torch.ones(1, 4),)), "inside cond"),
        (lambda: F.max_pool2d(torch.ones(1, 1, 2, 2).to_mkldnn(), 2), "max_pool2d: no case line"),
        (on_fake_tensors, "FakeTensor"),
        (lambda: subprocess.run([sys.executable, "-c", ""]), "processes"),
        (lambda: os.system(f"'{sys.executable}' -c ''"), "processes"),
    ],
)
def test_what_cannot_be_recorded_is_told(run, told):
    with opconform.capture() as captured:
        run()
    assert any(line.startswith("Not recorded") and told in line for line in captured.summary().splitlines())


def test_a_data_loaders_workers_are_told():
    """In another process: a fork of this one would share pytest-xdist's connection."""
    program = (
        "import opconform, torch\n"
        "with opconform.capture() as captured:\n"
        "    list(torch.utils.data.DataLoader([1], num_workers=1))\n"
        "print(captured.summary())\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Not recorded: any calls in the processes" in done.stdout, done.stderr


def test_earlier_threads_are_told_and_other_commands_are_not():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with opconform.capture() as captured:
            subprocess.run(["true"])
    assert "threads that started before" in captured.summary() and "processes" not in captured.summary()


@pytest.mark.sim
def test_on_the_simulated_npu_each_call_is_recorded_once():
    program = (
        "import opconform, opconform.simulator, torch\n"
        "opconform.simulator.install()\n"
        "model = torch.nn.Conv2d(2, 2, 1).npu()\n"
        "with opconform.capture() as captured:\n"
        "    for each in (model, torch.jit.script(model)):\n"
        "        each(torch.ones(1, 2, 3, 3).npu()).sum().backward()\n"
        "print(*captured.lines, sep='\\n')\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    convolutions = [line for line in done.stdout.splitlines() if "conv2d(" in line]
    assert [line.partition("# ")[2] for line in convolutions] == ["2 calls: Conv2d"] * 2, done.stderr
