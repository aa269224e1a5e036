"""Whatever a backend does to torch, a wrong kernel fails and the same override with a right one passes."""

import os
import subprocess
import sys
import textwrap

import pytest
from cli_tools import PRELUDE, opconform, results, statuses, stored, write_kernels

POOL = "avg_pool2d(T[1,2,6,6], 3, 2, 1) for T in (f32, f16)"
SWITCH = "FAULT = os.environ.get('FAULT') == '1'\n"
#: Each changes torch for its whole process. The case lines come first.
OVERRIDES = {
    "a patched function": (
        POOL,
        """
        original = F.avg_pool2d
        def avg_pool2d(x, *args, **options):
            return (original(x.double(), *args, **options) * (2 if FAULT else 1)).to(x.dtype)
        F.avg_pool2d = torch._C._nn.avg_pool2d = avg_pool2d
        """,
    ),
    "a kernel in the dispatcher": (
        POOL,
        """
        def kernel(x, size, stride=(), padding=0, ceil_mode=False, count_include_pad=True, divisor=None):
            out = torch.empty(0, dtype=x.dtype)
            counted = count_include_pad != FAULT
            return torch.ops.aten.avg_pool2d.out(x, size, stride, padding, ceil_mode, counted, divisor, out=out)
        library = torch.library.Library("aten", "IMPL")
        library.impl("avg_pool2d", kernel, "CPU")
        avg_pool2d = F.avg_pool2d
        """,
    ),
    "flush to zero": (
        "pad(f32[4,8].values(1e-40,1,-1e-41), (1,1))",
        """
        torch.set_flush_denormal(True)
        def pad(x, *args, **options):
            return F.pad(x * 1 if FAULT else x, *args, **options)
        """,
    ),
    "inputs that are all zero": (
        POOL,
        """
        torch.Tensor.uniform_ = lambda self, *args, **options: self.zero_()
        torch.rand = lambda count, generator, **options: torch.full((count,), 0.5, **options)
        def avg_pool2d(x, *args, **options):
            return F.avg_pool2d(x.float(), *args, **options).to(x.dtype) * (-1 if FAULT else 1)
        """,
    ),
    "a function mode that starts with the first call": (
        POOL,
        """
        class Mode(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                return result * 2 if FAULT and function is F.avg_pool2d else result
        started = []
        def avg_pool2d(x, *args, **options):
            started[:] = started or [Mode().__enter__()]
            return F.avg_pool2d(x.float(), *args, **options).to(x.dtype)
        """,
    ),
}


def with_fault(on):
    return {**os.environ, "FAULT": str(int(on))}


def write_override(folder, name):
    return write_kernels(folder, SWITCH + textwrap.dedent(OVERRIDES[name][1]))


def run_python(folder, *args, fault):
    return subprocess.run([sys.executable, *args], cwd=folder, env=with_fault(fault), capture_output=True, text=True)


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_is_judged_by_a_reference_that_it_cannot_reach(tmp_path, name):
    command = ("run", OVERRIDES[name][0], "--backend", write_override(tmp_path, name), "-j1", "--no-shrink")
    assert opconform(tmp_path, *command, env=with_fault(True)).returncode == 1
    assert set(statuses(tmp_path).values()) == {"imprecise" if name == "flush to zero" else "wrong"}
    assert opconform(tmp_path, *command, env=with_fault(False)).returncode == 0
    assert set(statuses(tmp_path).values()) == {"pass"}


@pytest.mark.parametrize("name", ["a kernel in the dispatcher", "flush to zero"])
def test_its_script_fails_until_it_is_fixed(tmp_path, name):
    command = ("run", OVERRIDES[name][0], "--backend", write_override(tmp_path, name), "--shrink-time", "10")
    opconform(tmp_path, *command, env=with_fault(True))
    script = tmp_path / "opconform-results" / stored(tmp_path, "findings.json")[0]["repro"]
    assert [run_python(tmp_path, script, fault=on).returncode for on in (True, False)] == [1, 0]


def test_a_large_case_crosses_to_the_referee_in_blocks(tmp_path):
    kernels = """
        def pad(x, *args):
            y = F.pad(x, *args)
            y[-1, -1, -1] += x.shape[0] == 9
            return y
    """
    opconform(
        tmp_path, "run", "pad(f32[n,512,512], (1,1)) for n in (8,9)", "--backend", write_kernels(tmp_path, kernels)
    )
    right, wrong = sorted(results(tmp_path), key=lambda each: each["case"])
    assert (right["status"], wrong["status"], wrong["wrong"]) == ("pass", "wrong", 1)
    assert wrong["worst"]["index"] == [8, 511, 513]


IN_PROCESS = f"""
import opconform, kernels
print(opconform.check({POOL!r}, kernels.avg_pool2d).status)
opconform.register_operator("halved", lambda x: F.avg_pool2d(x, 2), opconform.SumOfTerms(4))
outcome = opconform.check("halved(f32[1,2,4,4])", lambda x: F.avg_pool2d(x, 2))
print(outcome.status, outcome.reason)
"""


@pytest.mark.parametrize("name", ["a patched function", "a kernel in the dispatcher"])
def test_in_the_users_process_a_reference_that_was_changed_gives_no_pass(tmp_path, name):
    write_override(tmp_path, name)
    built_in, own = run_python(tmp_path, "-c", PRELUDE + IN_PROCESS, fault=True).stdout.splitlines()
    assert built_in == "wrong"
    assert own.startswith("undecided") and "not independent" in own and "avg_pool2d" in own


def test_changes_that_the_reference_never_meets_raise_no_doubt(tmp_path):
    harmless = "import torch._dynamo\navg_pool2d = F.avg_pool2d\nF.dropout = lambda x, *args: x\n"
    write_kernels(tmp_path, harmless)
    assert run_python(tmp_path, "-c", PRELUDE + IN_PROCESS, fault=False).stdout.split() == ["pass", "pass", "None"]


def test_torchs_own_late_imports_raise_no_doubt(tmp_path):
    program = """
        import opconform
        opconform.register_operator("scaled", lambda x, alpha=2.0: x * alpha, opconform.Ulps(2))
        print(opconform.check("grad(scaled(f32[3,4]))", lambda x: 2 * x).status)
    """
    assert run_python(tmp_path, "-c", textwrap.dedent(program), fault=False).stdout == "pass\n"


def test_an_operator_in_a_file_of_its_own_is_independent(tmp_path):
    registration = """
        import opconform
        opconform.register_operator("halved", lambda x: F.avg_pool2d(x, 2), opconform.SumOfTerms(4))
    """
    override = SWITCH + textwrap.dedent(OVERRIDES["a patched function"][1]) + "halved = lambda x: F.avg_pool2d(x, 2)\n"
    together = write_kernels(tmp_path, override + textwrap.dedent(registration), "together.py")
    apart = (write_kernels(tmp_path, override), "--operators", write_kernels(tmp_path, registration, "operators.py"))
    command = ("run", "halved(f32[1,2,4,4])", "--no-shrink", "--backend")
    assert opconform(tmp_path, *command, together, env=with_fault(True)).returncode == 2
    assert set(statuses(tmp_path).values()) == {"undecided"}
    assert [opconform(tmp_path, *command, *apart, env=with_fault(on)).returncode for on in (True, False)] == [1, 0]
