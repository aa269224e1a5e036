"""A run that checked nothing, or less than it seems to, must not look like one that passed."""

import os
import subprocess
import sys

import pytest
from cli_tools import opconform, results, statuses, write_kernels
from reports.report_samples import result, store

from opconform.backends import hardware

POOL = "avg_pool2d(f32[1,c,4,4], 2) for c in (1,2,3)"


@pytest.fixture
def green(tmp_path):
    assert opconform(tmp_path, "run", POOL, "--backend", "cpu", "--out", "r").returncode == 0
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        ("run", POOL, "--backend", "broken.py"),
        ("run", "missing.cases", "--backend", "cpu"),
        ("run", POOL, "--bakend", "cpu"),
        ("fuzz", "--backend", "broken.py", "--time", "1s"),
    ],
)
def test_a_failed_start_withdraws_the_verdict_and_keeps_the_results(green, command):
    write_kernels(green, "def avg_pool2d(:", "broken.py")
    before = results(green, "r")
    assert opconform(green, *command, "--out", "r").returncode == 2
    assert results(green, "r") == before
    for report in ("summary.md", "report.html"):
        assert "conforms" not in (green / "r" / report).read_text()
    assert "<error" in (green / "r" / "junit.xml").read_text()
    assert opconform(green, "report", "r", "--gate").returncode == 2


def test_a_mistake_in_the_projects_defaults_withdraws_the_verdict_in_their_folder(green):
    (green / "opconform.toml").write_text('out = "r"\nexpct = "e.toml"\n')
    assert opconform(green, "run", POOL).returncode == opconform(green, "report", "r", "--gate").returncode == 2


def test_resuming_restores_a_withdrawn_verdict(green):
    opconform(green, "run", "missing.cases", "--out", "r")
    assert opconform(green, "run", POOL, "--backend", "cpu", "--out", "r", "--resume").returncode == 0
    assert opconform(green, "report", "r", "--gate").returncode == 0


def test_a_leak_does_not_turn_later_cases_into_skipped(tmp_path):
    kernels = """
        import psutil, resource
        def pad(x, *args):
            for process in psutil.Process().children():  # as if this call had leaked all the memory that was left
                process.rlimit(resource.RLIMIT_AS, (process.memory_info().vms, resource.RLIM_INFINITY))
            return F.pad(x, *args)
    """
    cases = "pad(f32[n,300,1000], (1,1)) for n in (1,3,5)"
    opconform(tmp_path, "run", cases, "--backend", write_kernels(tmp_path, kernels), "-j1", "--no-shrink")
    assert "skipped" not in statuses(tmp_path).values()


def test_the_verdict_says_what_was_not_checked(tmp_path):
    kernels = write_kernels(tmp_path, "def avg_pool2d(x, size): return F.avg_pool2d(x.detach(), size)")
    cases = (POOL, "grad(avg_pool2d(f32[1,1,4,4], 2))", "pad(f32[2], (1,1))")
    done = opconform(tmp_path, "run", *cases, "--backend", kernels)
    said = " ".join(done.stdout.split())
    assert done.returncode == 0
    assert "Nothing of pad was checked." in said and "No backward pass was checked." in said


def test_pytest_fails_if_it_checked_nothing(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "pool.cases").write_text(POOL)
    kernels = write_kernels(tmp_path, "avgpool2d = pad = F.pad")
    command = [sys.executable, "-m", "pytest", "pool.cases", "--opconform-backend", kernels, "--junitxml=j.xml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "3 skipped" in done.stdout and "Nothing was checked" in done.stdout
    assert 'failures="1"' in (tmp_path / "j.xml").read_text()


def test_a_retry_does_not_hide_a_shard_that_regressed(tmp_path):
    record = {"expected_support": {"avg_pool2d forward f32": [3, 0]}, "regressions": ["lost"]}
    first = store(tmp_path / "first", [result(1)], shard=[1, 2])
    red = store(tmp_path / "red", [result(2), result(3, "unsupported")], shard=[2, 2], **record)
    retry = store(tmp_path / "retry", [result(2), result(3)], shard=[2, 2])
    assert opconform(tmp_path, "report", first, retry, red, "--gate", "--out", "all").returncode == 1


def test_a_shard_that_checked_nothing_is_missing(tmp_path):
    first = store(tmp_path / "first", [result(1)], shard=[1, 2])
    empty = store(tmp_path / "empty", [result(2, "unsupported")], shard=[2, 2])
    retry = store(tmp_path / "retry", [result(2)], shard=[2, 2])
    assert opconform(tmp_path, "report", first, empty, "--gate", "--out", "a").returncode == 2
    assert opconform(tmp_path, "report", first, empty, retry, "--gate", "--out", "b").returncode == 0


def test_runs_with_no_case_in_common_cannot_be_compared(tmp_path):
    old, new = store(tmp_path / "old", [result(1)]), store(tmp_path / "new", [result(2)])
    done = opconform(tmp_path, "diff", old, new)
    assert done.returncode == 2 and "no case in common" in done.stderr


@pytest.mark.skipif(bool(hardware.nvidia_driver()), reason="this machine has an accelerator of its own")
@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("torch_npu.py", "raise ImportError('libhccl.so: cannot open shared object file')", "libhccl.so"),
        ("npu-smi", "", "torch_npu is not installed"),
        ("nvidia-smi", "", "nvidia-smi"),
    ],
)
def test_auto_does_not_simulate_in_place_of_a_broken_accelerator(tmp_path, file, text, cause):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / file).write_text(text)
    (tmp_path / "site" / file).chmod(0o755)
    env = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PATH": f"{tmp_path / 'site'}:{os.environ['PATH']}"}
    done = opconform(tmp_path, "run", POOL, env=env)
    assert done.returncode == 2 and cause in " ".join(done.stderr.split())
