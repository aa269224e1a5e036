import os
import sys

import pytest
import torch
import torch.nn.functional as F
from sim_child import in_child, stderr_so_far

from opconform.backends.base import Fallback, Unsupported
from opconform.backends.npu import NpuBackend
from opconform.errors import BackendUnavailable
from opconform.language.lines import parse_case
from opconform.numerics.allowances import Allowances
from opconform.simulator import Settings
from opconform.simulator.backend import SimBackend

INEXACT_IN_HF32 = 1 + 2**-12
POOL = "avg_pool2d(f32[1,1,2,2], 2)"


def run(backend, line, value=1.0):
    call = parse_case(line).last
    backend.require(call)
    with backend.running(call):
        tensors = {name: backend.place(torch.full(spec.shape, value)) for name, spec in call.tensors.items()}
        result = backend.run(call, {**call.args, **tensors})
        if call.grad:
            leaf = tensors["input"].requires_grad_()
            backend.run(call, {**call.args, **tensors}).backward(torch.ones_like(result))
            result = leaf.grad
        backend.synchronize()
        return backend.fetch(result)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("raise ImportError('libhccl.so: cannot open shared object file')", r"libhccl\.so.*CANN"),
        ("import tbe_that_cann_brings", "tbe_that_cann_brings.*CANN"),
        ("raise ModuleNotFoundError(name='torch_npu')", "not installed"),
    ],
)
def test_an_import_failure_names_its_cause(tmp_path, monkeypatch, source, message):
    (tmp_path / "torch_npu.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(BackendUnavailable, match=message):
        NpuBackend()


@in_child
def test_missing_devices_are_named():
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "9"
    with pytest.raises(BackendUnavailable, match=r"no NPU device.*VISIBLE_DEVICES is '9'"):
        SimBackend(settings=Settings(has_device=False))
    with pytest.raises(BackendUnavailable, match="no npu:1"):
        SimBackend(1)


@pytest.mark.parametrize(("chip", "granted"), [("Ascend910B1", "nc1hwc0"), ("Ascend950PR", "nchw")])
@in_child
def test_formats_are_set_and_read_back(chip, granted):
    backend = SimBackend(settings=Settings(chip=chip))
    assert backend.cast(backend.place(torch.ones(2, 2, 2, 2)), "nc1hwc0")[1] == granted
    description = backend.describe()
    assert description.simulated and "simulated" in description.device and chip in description.device


@in_child
def test_a_refused_cast_runs_as_it_is():
    backend = SimBackend()
    tensor, granted = backend.cast(backend.place(torch.ones(2, 2)), "ndc1hwc0")
    assert (tensor.tolist(), granted) == ([[1, 1], [1, 1]], "nd")


@in_child
def test_hf32_is_on_only_for_the_operators_that_allow_it():
    backend = SimBackend(allow=Allowances.parse(["tf32:conv1d"]))
    assert backend.describe().switches["allow_hf32"] == ["conv1d"]
    for _ in range(2):
        assert run(backend, "conv2d(f32[1,1,1,1], f32[1,1,1,1])", INEXACT_IN_HF32).item() > 1
        assert run(backend, "conv1d(f32[1,1,1], f32[1,1,1])", INEXACT_IN_HF32).item() == 1
        assert run(backend, "grad(conv1d(f32[1,1,1], f32[1,1,1]))", INEXACT_IN_HF32).item() == 1


@in_child
def test_float64_is_unsupported():
    with pytest.raises(Unsupported, match="float64"):
        run(SimBackend(), "avg_pool2d(f64[1,1,2,2], 2)")


@pytest.mark.parametrize("refuses", [True, False])
@pytest.mark.parametrize(("operator", "line"), [("avg_pool2d", POOL), ("avg_pool2d_backward", f"grad({POOL})")])
@in_child
def test_every_fallback_is_reported(refuses, operator, line):
    if not refuses:
        os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "0"
    os.environ["TORCH_NPU_WARNING_DISABLE"] = "1"
    backend = SimBackend(settings=Settings(cpu_fallback=(operator,)))
    for _ in range(2):
        with pytest.raises(Fallback, match=f"aten::{operator} ") as caught:
            run(backend, line)
        assert caught.value.once != refuses
        assert run(backend, "max_pool2d(f32[1,1,2,2], 2)").item() == 1
    assert stderr_so_far().count("CAUTION") == (not refuses)


@in_child
def test_a_fallback_is_heard_and_passed_on_when_stderr_is_a_pipe():
    os.environ["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "0"
    backend = SimBackend(settings=Settings(cpu_fallback=("avg_pool2d",)))
    reader, writer = os.pipe()
    os.dup2(writer, 2)
    with pytest.raises(Fallback):
        run(backend, POOL)
    os.write(2, b"end")
    assert b"CAUTION" in os.read(reader, 1000)


@in_child
def test_a_late_error_surfaces_in_its_own_case():
    backend = SimBackend(settings=Settings(failing=("avg_pool2d",)))
    with pytest.raises(RuntimeError, match="failed in avg_pool2d"):
        run(backend, POOL)


@in_child
def test_npu_convolution_and_its_script_reach_the_vendor_operator():
    backend, line = SimBackend(), "npu_convolution(f32[1,2,4,4], f32[3,2,3,3], stride=2, padding=1)"
    expected = F.conv2d(torch.ones(1, 2, 4, 4), torch.ones(3, 2, 3, 3), stride=2, padding=1)
    assert torch.equal(run(backend, line), expected)

    script = backend.script(parse_case(line.replace("4,4]", "4,4].nc1hwc0")).last)
    names = {"torch": torch, "x": torch.ones(1, 2, 4, 4).npu(), "w": torch.ones(3, 2, 3, 3).npu()}
    exec(script.setup, names)
    blocked = names["x"] = eval(script.format_cast.format(tensor="x", code=3), names)
    assert sys.modules["torch_npu"].get_npu_format(blocked) == 3
    assert torch.equal(eval(f"{script.function}(x, w, None, 2, (1, 1), 1, 1)", names).cpu(), expected)
