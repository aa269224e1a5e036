"""A worker is kept for as long as it computes, and no case is blamed for what another did."""

import os
from collections import Counter

import psutil
import pytest
from cli_tools import results, start, statuses, stored, wait_for, write_kernels
from device_tools import pads, run_on, starts

SPOILING = """
dead = False

def pad(x, p, *rest, **options):
    global dead
    if dead:
        {after}
    if len(x) in {triggers}:
        dead = True
        {trigger}
    return F.pad(x, p)
"""
SILENT = "return torch.empty(len(x) + 2)"
STICKY = "raise RuntimeError('an illegal memory access')"


@pytest.mark.parametrize(
    ("trigger", "after", "triggers", "status"),
    [
        ("raise NotImplementedError('no such size')", SILENT, (10, 11, 12, 20), "unsupported"),
        (STICKY, STICKY, (10, 11, 12, 20), "error"),
        ("return F.pad(x, p) + 1", SILENT, (14, 20), "wrong"),
        (STICKY, "os.abort()", (14,), "error"),
        (STICKY, "time.sleep(999)", (14,), "error"),
    ],
    ids=["refusal", "sticky from the start", "wrong", "then crashes", "then hangs"],
)
def test_a_spoilt_worker_blames_no_later_case(tmp_path, trigger, after, triggers, status):
    source = SPOILING.format(trigger=trigger, after=after, triggers=triggers)
    run_on(tmp_path, source, pads(24, 10), "-j1", "--no-shrink", "--timeout", 2)
    assert statuses(tmp_path) == {f"pad(f32[{n}], (1,1))": status if n in triggers else "pass" for n in range(10, 24)}


def test_a_refusal_spoils_no_later_call_of_its_sequence(tmp_path):
    source = SPOILING.format(trigger="raise NotImplementedError('no')", after=SILENT, triggers=(9,))
    assert run_on(tmp_path, source, pads(4), "pad(f32[9], (1,1)); pad(f32[5], (1,1))", "-j1").returncode == 0
    assert [each["status"] for each in results(tmp_path)] == ["pass"] * 3 + ["unsupported"]


@pytest.mark.parametrize("after", ["return torch.zeros(len(x) + 2)", STICKY])
@pytest.mark.parametrize("before", [[], ["pad(f32[9], (1,1))"]])
def test_a_rejected_call_that_spoils_the_worker_blames_no_later_case(tmp_path, after, before):
    source = SPOILING.format(trigger="raise RuntimeError('bad padding')", after=after, triggers=(3,))
    source = source.replace("    if dead:", "    if dead and len(p) == 2:")
    assert run_on(tmp_path, source, *before, "rejects(pad(f32[3], (1,)))", pads(9, 4), "-j1").returncode == 0


@pytest.mark.parametrize(("condition", "most"), [("True", 2), ("len(x) > 9", 1)])
def test_raising_costs_no_restart(tmp_path, condition, most):
    source = f"def pad(x, p):\n    if {condition}: raise ValueError(len(x))\n    return F.pad(x, p)"
    run_on(tmp_path, source, pads(50, 10), "-j1", "--no-shrink")
    assert Counter(statuses(tmp_path).values()) == {"error": 40}
    assert starts(tmp_path) <= most


def test_many_operators_that_all_raise_cost_few_starts(tmp_path):
    source = "globals().update({name: lambda *a, **k: 1 / 0 for name in dir(F) if 'pool' in name})"
    run_on(tmp_path, source, "smoke", "--op", "pool", "-j1")
    assert set(statuses(tmp_path).values()) == {"error"}
    assert starts(tmp_path) <= 3


KILLED_ONCE = """
def pad(x, p):
    if len(x) == 5 and not os.path.exists("victim"):
        with open("pid", "w") as file:
            file.write(str(os.getpid()))
        os.rename("pid", "victim")
        time.sleep(999)
    return F.pad(x, p)
"""


@pytest.mark.parametrize("victim", ["worker", "fork server"])
def test_a_kill_from_outside_is_no_crash(tmp_path, victim):
    process = start(tmp_path, "run", pads(9), "--backend", write_kernels(tmp_path, KILLED_ONCE), "-j1")
    wait_for((tmp_path / "victim").exists)
    worker = psutil.Process(int((tmp_path / "victim").read_text()))
    (worker if victim == "worker" else worker.parent()).kill()
    output = process.communicate()[0]
    assert (process.returncode, stored(tmp_path, "run.json")["counts"]) == (0, {"pass": 8}), output


def test_a_fork_server_that_is_killed_as_it_starts_gives_the_cause(tmp_path):
    (tmp_path / "torch.py").write_text("import time\nopen('importing', 'w').close()\ntime.sleep(999)")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    process = start(tmp_path, "run", pads(3), "--backend", "cpu", env=env)
    wait_for((tmp_path / "importing").exists)
    [server] = [each for each in psutil.Process(process.pid).children() if "forkserver" in " ".join(each.cmdline())]
    (tmp_path / "torch.py").write_text("import os\nos.kill(os.getpid(), 9)")  # should it be started again
    server.kill()
    output = process.communicate()[0]
    assert (process.returncode, "the process that starts the workers was killed" in output) == (2, True), output


def test_a_kernel_that_always_gets_itself_killed_still_crashes(tmp_path):
    source = "def pad(x, p):\n    if len(x) == 3: os.kill(os.getpid(), 9)\n    return F.pad(x, p)"
    run_on(tmp_path, source, pads(6), "--no-shrink")
    assert stored(tmp_path, "run.json")["counts"] == {"pass": 4, "crash": 1}
