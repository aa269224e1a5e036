"""The results, expectations files and scripts that the release wrote still open and run."""

import runpy
import subprocess
import sys

import pytest
import torch
from cli_tools import opconform, results, statuses, stored
from released_tools import SNAPSHOT, read_json, read_text, unpack_project

from opconform.expectations.file import Expectations
from opconform.faults.library import correct_kernel
from opconform.operators.variants import Variant
from opconform.results.model import Result

RERUN = ("run", "red.cases", "--backend", "kernels.py", "-j", "1", "--no-shrink")
FINDINGS = read_json("project/results/findings.json")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # a script adds its kernels file's folder
    return unpack_project(tmp_path)


def exits_with(status, done):
    assert done.returncode == status, done.stdout + done.stderr


def failures(folder, out="opconform-results"):
    return [each for each in results(folder, out) if each["status"] in ("wrong", "error")]


def fix(kernels):
    kernels.write_text(kernels.read_text().replace("FIXED = False", "FIXED = True"))


def exit_status(script):
    try:
        with torch.random.fork_rng():
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        return stop.code or 0 if not isinstance(stop.code, str) else 1
    return 0


def test_report_opens_its_results(project):
    exits_with(1, opconform(project, "report", "results", "--gate", "--out", "again"))
    assert statuses(project, "again") == statuses(project, "results")
    again = {each["case"]: each for each in stored(project, "findings.json", "again")}
    assert len(again) == len(FINDINGS) == 3
    for finding in FINDINGS:
        now = again[finding["case"]]
        assert all(now[key] == finding[key] for key in ("cases", "members", "needs", "summary"))
        assert (project / "again" / now["repro"]).is_file()
        assert now["repro"] in (project / "again/report.html").read_text(encoding="utf-8")


def test_its_expectations_gate_the_same_run_green_and_diff_finds_no_change(project):
    exits_with(0, opconform(project, *RERUN, "--expect", "expectations.toml"))
    assert statuses(project) == statuses(project, "results")
    assert all(each["known"] for each in failures(project))
    assert stored(project, "run.json")["stale_expectations"] == []
    exits_with(0, opconform(project, "diff", "results", "opconform-results", "--gate"))


def test_its_results_serve_as_a_baseline(project):
    exits_with(0, opconform(project, *RERUN, "--baseline", "results"))
    assert [each["inherited"] for each in failures(project)] == [True] * len(failures(project, "results"))


def test_expect_records_its_results(project):
    exits_with(0, opconform(project, "expect", "results", "-o", "new.toml"))
    expectations = Expectations(project / "new.toml")
    assert all(expectations.mark(Result.from_json(each)) is not None for each in failures(project, "results"))


@pytest.mark.parametrize("name", sorted(path.stem for path in (SNAPSHOT / "expectations").iterdir()))
def test_its_expectations_for_the_runtimes_load(name, tmp_path):
    (tmp_path / name).write_text(text := read_text(f"expectations/{name}.xz"), encoding="utf-8")
    assert len(Expectations(tmp_path / name).patterns) == text.count("\n[[expect]]") > 0


@pytest.mark.parametrize("finding", FINDINGS, ids=lambda each: each["result"]["op"])
def test_a_script_for_a_kernels_file_fails_until_the_kernel_is_fixed(project, finding):
    script = project / "results" / finding["repro"]
    if finding["result"]["status"] == "error":
        with pytest.raises(RuntimeError, match="no tiling"):
            exit_status(script)
    else:
        assert exit_status(script) == 1
    fix(project / "kernels.py")
    assert exit_status(script) == 0


@pytest.mark.parametrize("name", ["fault", "fault_gradient"])
def test_a_script_for_a_simulated_fault_fails_until_the_kernel_is_fixed(project, name, monkeypatch):
    assert exit_status(project / f"scripts/{name}.py") == 1
    monkeypatch.setattr(Variant, "kernels", lambda variant: {op: correct_kernel(op) for op in variant.ops})
    assert exit_status(project / f"scripts/{name}.py") == 0


@pytest.mark.sim
def test_a_script_for_an_npu_format_fails_until_the_kernel_is_fixed(project):
    """In a process of its own, since it installs the simulator."""

    def run():
        command = [sys.executable, project / "scripts/npu_format.py"]
        return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)

    exits_with(1, broken := run())
    assert "Traceback" not in broken.stderr
    fix(project / "npu_kernels.py")
    exits_with(0, run())
