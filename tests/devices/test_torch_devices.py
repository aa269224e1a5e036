import subprocess
import sys
import warnings

import pytest
import torch

from opconform.api import check
from opconform.backends.base import Backend, Fallback, Unsupported
from opconform.backends.torch_device import Cuda, TorchDevice
from opconform.engine import machine
from opconform.engine.messages import Task
from opconform.engine.pool import WorkerPool
from opconform.engine.settings import CheckSettings
from opconform.language import parse_case
from opconform.numerics.allowances import Allowances

CALL = parse_case("pad(f32[2], (1,1))").last


def test_tf32_is_on_only_for_operators_that_allow_it():
    backend = Cuda("cpu", Allowances.parse(["tf32:conv1d"]))  # the switches exist without a GPU
    seen = []
    for line in ("conv1d(f32[1,1,2], f32[1,1,1])", "conv2d(f32[1,1,2,2], f32[1,1,1,1])"):
        with backend.running(parse_case(line).last):
            seen.append((torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32))
    assert seen == [(True, True), (False, False)]
    switches = backend.describe().switches
    assert (switches["cudnn.allow_tf32"], switches["allow_tf32_for"]) == (False, ["conv1d"])


def test_the_newer_switches_are_overruled_and_put_back():
    program = """
import torch
from opconform.backends.torch_device import Cuda
from opconform.language import parse_case
from opconform.numerics.allowances import Allowances

backends, call = torch.backends, parse_case("conv1d(f32[1,1,2], f32[1,1,1])").last
backends.fp32_precision = backends.cuda.matmul.fp32_precision = "tf32"
backends.cudnn.rnn.fp32_precision = "ieee"
backend = Cuda("cpu", Allowances())
def show():
    print(*(each.fp32_precision for each in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)))
with backend.running(call):
    show()
show()
exec(backend.script(call).setup)
show()
"""
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has only the older switches")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == ["ieee ieee ieee", "tf32 ieee tf32", "ieee ieee ieee"], done.stderr


@pytest.mark.parametrize("allow", [[], ["half-accumulate"]])
def test_cublas_adds_in_half_only_if_that_is_allowed(allow):
    backend, matmul = Cuda("cpu", Allowances.parse(allow)), torch.backends.cuda.matmul
    with backend.running(CALL):
        assert (
            matmul.allow_fp16_reduced_precision_reduction
            == matmul.allow_bf16_reduced_precision_reduction
            == bool(allow)
        )
    assert matmul.allow_fp16_reduced_precision_reduction
    assert backend.describe().switches["cuda.matmul.allow_fp16_reduced_precision_reduction"] == bool(allow)


def mock_device(kind):
    backend = TorchDevice("cpu")
    backend.device = torch.device(kind)
    return backend


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (
            "mps",
            "The operator 'aten::x' is not supported on the MPS backend and will fall back to run on the CPU.",
        ),
        ("xpu", "Aten Op fallback from XPU to CPU happends."),
    ],
)
def test_a_warning_of_a_fallback_is_no_pass(kind, words):
    with pytest.raises(Fallback, match="ran on the CPU"), mock_device(kind).running(CALL):
        assert torch.is_warn_always_enabled()
        warnings.warn(words, stacklevel=1)
    with mock_device(kind).running(CALL):
        warnings.warn("something else", stacklevel=1)


def test_a_gpu_without_float64_declines_it():
    with pytest.raises(Unsupported), mock_device("xpu").running(CALL):
        raise RuntimeError("Required aspect fp64 is not supported on the device")


@pytest.mark.parametrize(("free", "status"), [(2**20, "skipped"), (2**36, "error")])
def test_running_out_of_memory_with_ample_room_is_the_kernels_fault(free, status):
    class Greedy(Backend):
        def free_memory(self):
            return free

        def run(self, call, arguments):
            raise torch.OutOfMemoryError("CUDA out of memory")

    assert check(CALL.text, Greedy()).status == status


def test_many_cores_need_no_more_memory_than_eight(monkeypatch):
    task, needs = Task.of(parse_case("group_norm(f32[64,64,512,512], 8)")), []
    for cores in (8, 192):
        monkeypatch.setattr(machine, "core_count", lambda cores=cores: cores)
        needs.append(WorkerPool(["cpu"], CheckSettings(), 1)._need(task))
    assert needs[0] == needs[1] > 0
