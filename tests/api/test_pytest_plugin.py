import subprocess
import sys

import pytest

from opconform.cases.model import short_hash

KERNELS = """
import os, torch.nn.functional as F
pad = F.pad
def avg_pool2d(x, k): return F.max_pool2d(x, k)
def pixel_shuffle(x, n): os.abort()
"""
CASES = """\
pixel_shuffle(f32[1,4,2,2], 2)
pad(T[2,3], (1,1)) for T in (f32, i32)
avg_pool2d(f32[1,1,4,4], 2)
group_norm(f32[1,2,4], 1)
pad(f32[1,2,4], (4,0), mode='reflect')
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "ops.cases").write_text(CASES)

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("options", [(), ("-n", "2")])
def test_each_status_has_its_outcome_and_a_crash_costs_one_test(run, options):
    output = run("--opconform-backend", "kernels.py", "-rs", *options)
    assert "3 failed, 2 passed, 1 skipped" in output
    assert "ops.cases:1: CRASH" in output and "ops.cases:5: INVALID" in output
    assert "ops.cases:3: WRONG  avg_pool2d(f32[1,1,4,4], 2)" in output
    assert "ops.cases:4: unsupported: kernels.py has no function group_norm" in output


@pytest.mark.parametrize(
    ("words", "count"), [("pad", 3), ("pad and i32", 1), (short_hash("avg_pool2d(f32[1,1,4,4], 2)"), 1)]
)
def test_k_selects_by_operator_dtype_and_hash(run, words, count):
    assert f"{count}/6 tests collected" in run("ops.cases", "--collect-only", "-k", words)


def test_a_known_failure_is_xfailed_and_a_new_one_still_fails(run, tmp_path):
    (tmp_path / "known.toml").write_text('[[expect]]\nop = "pool"\nstatus = "wrong"\nreason = "bug 12"\n')
    (tmp_path / "opconform.toml").write_text('expect = "known.toml"')
    output = run("--opconform-backend", "kernels.py", "-rx")
    assert "2 failed, 2 passed, 1 skipped, 1 xfailed" in output and "bug 12" in output
    assert "absent.toml: No such file" in run("--opconform-expect", "absent.toml")


def test_a_parse_error_is_a_collection_error_with_its_line(run, tmp_path):
    (tmp_path / "test_bad.cases").write_text("\npadd(f32[2], (1,1))\n")
    output = run()
    assert "test_bad.cases:2: unknown operator 'padd'" in output and "1 error" in output and "Traceback" not in output


def test_a_run_that_does_not_ask_imports_nothing_and_collects_no_data_file(run, tmp_path):
    (tmp_path / "test_light.py").write_text(
        "import sys\ndef test():\n    ours = {n for n in sys.modules if n.startswith(('opconform', 'torch'))}\n"
        "    assert ours == {'opconform', 'opconform.pytest_plugin'}\n"
    )
    output = run()
    assert "1 passed in" in output and "were not collected" in output
    assert "7 tests collected" in run("--collect-only", "-o", "opconform_files=ops*")


def test_an_unavailable_backend_fails_and_is_never_a_skip(run):
    output = run("--opconform-backend", "missing.py")
    assert "6 failed" in output and "cannot read" in output


@pytest.mark.sim
def test_the_flag_gives_conftest_and_tests_the_stand_in(run, tmp_path):
    (tmp_path / "conftest.py").write_text("import torch_npu\n")
    (tmp_path / "test_npu.py").write_text("import torch\ndef test(): assert torch.ones(2).npu().device.type == 'npu'\n")
    assert "No module named 'torch_npu'" in run()
    output = run("--opconform-sim", "-n", "1")
    assert "1 passed" in output and "simulated" in output
