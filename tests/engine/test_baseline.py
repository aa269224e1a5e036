"""`--baseline`, live and stored."""

import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from cli_tools import opconform, results, stored, write_kernels

from opconform.results.baseline import is_shared
from opconform.results.model import Result, Status, Symptom, Worst

CASES = "avg_pool2d(f32[1,c,4,4], 2) for c in range(1, 7)\n"
KERNELS = """
def avg_pool2d(x, k):
    if x.shape[1] == 2:
        raise RuntimeError("no tiling")
    if x.shape[1] == 3:
        os.abort()
    return F.avg_pool2d(x, k) * {factors}.get(x.shape[1], 1)
"""
OWN = ["avg_pool2d(f32[1,4,4,4], 2)", "avg_pool2d(f32[1,5,4,4], 2)"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline")
    (folder / "a.cases").write_text(CASES)
    for name, factors in {"gpu": {4: 1.01}, "alike": {4: 1.015}, "worse": {4: 1.5, 5: 2}}.items():
        write_kernels(folder, KERNELS.format(factors=factors), f"{name}.py")
    assert opconform(folder, "run", "a.cases", "--backend", "gpu.py", "--out", "gpu", "--no-shrink").returncode == 1
    return folder


def run(folder, backend, baseline, *options, out="out"):
    return opconform(folder, "run", "a.cases", "--backend", backend, "--baseline", baseline, "--out", out, *options)


def inherited(folder, out="out"):
    return sorted(each["status"] for each in results(folder, out) if each.get("inherited"))


@pytest.mark.parametrize("baseline", ["gpu.py", "gpu"])
def test_shared_failures_are_inherited_and_larger_ones_are_not(folder, baseline):
    done = run(folder, "alike.py", baseline)
    assert done.returncode == 0 and "3 fail on the baseline too" in done.stdout, done.stdout + done.stderr
    assert inherited(folder) == ["crash", "error", "wrong"] and stored(folder, "findings.json", "out") == []
    suite = ElementTree.parse(folder / "out/junit.xml").getroot()
    assert (suite.get("failures"), suite.get("errors"), suite.get("skipped")) == ("0", "0", "3")
    assert run(folder, "worse.py", baseline).returncode == 1
    assert inherited(folder) == ["crash", "error"]
    assert sorted(case for each in stored(folder, "findings.json", "out") for case in each["members"]) == OWN


def test_shards_merge_and_a_resumed_run_is_compared_anew(folder):
    for shard in (1, 2):
        assert run(folder, "alike.py", "gpu", "--shard", f"{shard}/2", out=f"s{shard}").returncode == 0
    assert opconform(folder, "report", "s1", "s2", "--out", "all", "--gate").returncode == 0
    assert inherited(folder, "all") == ["crash", "error", "wrong"]
    assert "Inherited from the baseline" in (folder / "all/summary.md").read_text()
    assert run(folder, "alike.py", "cpu", "--no-shrink").returncode == 1
    assert run(folder, "alike.py", "gpu", "--resume").returncode == 0


@pytest.mark.parametrize(
    ("options", "words", "left"),
    [
        (("--seed", 1), "it ran with seed 0, and this run with seed 1", []),
        (("--allow", "tf32"), "it allowed no lower precision, and this run allows tf32", []),
        (("avg_pool2d(f32[2,4,4,4], 2)",), "it did not check the same cases", ["crash", "error", "wrong"]),
    ],
)
def test_what_cannot_be_compared_is_named_and_not_inherited(folder, options, words, left):
    done = run(folder, "alike.py", "gpu", "--no-shrink", *options)
    assert done.returncode == 1 and f"cannot be compared with the baseline gpu: {words}" in done.stdout
    assert inherited(folder) == left


def test_a_baseline_that_is_of_no_use_gives_no_verdict(folder):
    (folder / "empty.py").write_text("def pad(x, widths): return x")
    for baseline, words in [("absent.py", "cannot start"), ("no/such", "no such folder"), ("empty.py", "none of this")]:
        done = run(folder, "alike.py", baseline)
        assert done.returncode == 2 and words in done.stderr, done.stderr
    done = opconform(folder, "run", "pad(f32[2], (1,1))", "--backend", "cpu", "--baseline", "gpu")
    assert done.returncode == 2 and "none of this run's cases" in done.stderr
    before = results(folder, "gpu")
    assert run(folder, "alike.py", "gpu", out="gpu").returncode == 2 and results(folder, "gpu") == before


@pytest.mark.parametrize("baseline", ["gpu.py", "gpu"])
def test_pytest_xfails_what_is_inherited(folder, baseline):
    options = ["--opconform-backend", "worse.py", f"--opconform-baseline={baseline}"]
    done = subprocess.run([sys.executable, "-m", "pytest", "a.cases", *options], cwd=folder, capture_output=True)
    assert b"2 failed, 2 passed, 2 xfailed" in done.stdout


GROSS = Result(Status.WRONG, "", Symptom.VALUES, "input", Worst((0,), 3.0, 1.0, 0.01), 5, 1000, error=0.7)


@pytest.mark.parametrize(
    "ours",
    [
        replace(GROSS, wrong=900),
        replace(GROSS, worst=Worst((0,), 3000.0, 1.0, 0.01), error=1.0),
        replace(GROSS, error=float("inf")),
        replace(GROSS, error=0.001),
        replace(GROSS, also=["weight"]),
        replace(GROSS, tensor="output", also=["input"]),
        Result(Status.CRASH),
    ],
    ids=["wider", "larger", "nan", "slight", "another gradient", "the output too", "crash"],
)
def test_a_gross_error_of_the_baseline_excuses_no_other(ours):
    assert is_shared(GROSS, GROSS) and not is_shared(ours, GROSS)


def test_stale_memory_is_shared_whatever_it_held():
    finite, not_a_number = replace(GROSS, error=1.9), replace(GROSS, error=float("inf"))
    assert is_shared(finite, not_a_number) and is_shared(not_a_number, finite)
    assert not is_shared(replace(not_a_number, wrong=9), finite)


@pytest.mark.parametrize("baseline", ["gpu.py", "gpu"])
@pytest.mark.parametrize(("crashes", "status"), [(2, 0), (99, 1)], ids=["by luck", "always"])
def test_a_crash_on_another_case_is_inherited_only_if_it_is_by_luck(folder, baseline, crashes, status):
    (folder / "count").write_text("")
    source = f"""
    def avg_pool2d(x, k):
        if x.shape[1] == 6 and os.path.getsize("count") < {crashes}:
            with open("count", "a") as count:
                count.write("x")
            os.abort()
        return F.avg_pool2d(x, k)
    """
    done = run(folder, write_kernels(folder, source, "unsteady.py"), baseline, "--no-shrink", "-j1")
    assert done.returncode == status and "1 crash" in done.stdout
