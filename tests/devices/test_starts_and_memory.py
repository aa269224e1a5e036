"""Devices that start slowly, take one process only, fill up, or compile."""

import shutil

import pytest
from cli_tools import results, statuses, stored
from device_tools import pads, run_on, starts

POOLS = "avg_pool2d(f32[2,c,9,8], 3, s, p) for c in (3, 21, 40) for s in (1, 2) for p in (0, 1)"
TWO_FAULTS = """
time.sleep({seconds})

def avg_pool2d(x, k, stride=None, padding=0):
    if padding:
        raise RuntimeError("no padding")
    return F.avg_pool2d(x, k, stride) + (x.shape[1] > 20)
"""
EXCLUSIVE = """
import fcntl
context = open("context", "w")
fcntl.flock(context, fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


def essence(folder):
    return [(each["case"], each["cases"], each["needs"], each["repro"]) for each in stored(folder, "findings.json")]


def test_two_faults_take_few_starts_and_a_slow_start_changes_no_finding(tmp_path):
    run_on(tmp_path, TWO_FAULTS.format(seconds=0), POOLS, "-j1")
    found = essence(tmp_path)
    assert len(found) == 2 and all(needs and script for _, _, needs, script in found)
    assert starts(tmp_path) <= 4
    run_on(tmp_path, TWO_FAULTS.format(seconds=4), POOLS, "-j1", "--shrink-time", 7)
    assert essence(tmp_path) == found


def test_a_device_that_takes_one_process_runs_and_shrinks_with_one(tmp_path):
    many = "avg_pool2d(f32[1,1,n,3], 1) for n in range(1, 600)"
    done = run_on(tmp_path, EXCLUSIVE + TWO_FAULTS.format(seconds=0), POOLS, many, "-j3")
    assert (done.returncode, done.stderr.count("going on with fewer workers")) == (1, 1), done.stderr
    assert len(results(tmp_path)) == len(statuses(tmp_path)) == 611
    assert [bool(needs and script) for _, _, needs, script in essence(tmp_path)] == [True, True]


def test_the_only_worker_gets_another_attempt_to_start(tmp_path):
    source = "assert number != 2\ndef pad(x, p):\n    if len(x) == 1: os.abort()\n    return F.pad(x, p)"
    run_on(tmp_path, source, pads(5), "-j1", "--no-shrink")
    assert stored(tmp_path, "run.json")["counts"] == {"pass": 3, "crash": 1}


def test_a_device_that_never_starts_again_gives_no_verdict(tmp_path):
    done = run_on(tmp_path, "assert number == 1, 'gone'\ndef pad(x, p): os.abort()", pads(5), "-j1")
    assert (done.returncode, "gone" in done.stderr, len(results(tmp_path))) == (2, True, 1)


def test_a_case_that_is_too_large_for_the_device_is_skipped(tmp_path):
    source = """
    def pad(x, p):
        if len(x) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB")
        return F.pad(x, p)
    """
    done = run_on(tmp_path, source, pads(41), "-j2")
    assert (done.returncode, stored(tmp_path, "run.json")["counts"]) == (0, {"pass": 20, "skipped": 20})
    assert "too large for the device" in done.stdout and starts(tmp_path) == 2


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_leak_stays_a_fault(tmp_path, jobs):
    source = """
    held = []
    def pad(x, p):
        held.append(x)
        if len(held) > 500:
            raise torch.OutOfMemoryError("NPU out of memory")
        return F.pad(x, p)
    """
    assert run_on(tmp_path, source, pads(700), "--jobs", jobs, "--no-shrink").returncode == 1
    failed = [each for each in results(tmp_path) if each["status"] != "pass"]
    assert 0 < len(failed) < 4 and len(results(tmp_path)) == 699
    assert all(each["status"] == "error" and "left memory in use" in each["reason"] for each in failed)


def test_a_device_that_fills_up_goes_on_with_fewer_workers(tmp_path):
    source = """
    import psutil
    open(f"{os.getpid()}.pid", "w").close()

    def others():
        pids = [int(name[:-4]) for name in os.listdir() if name.endswith(".pid")]
        return [pid for pid in pids if pid != os.getpid() and psutil.pid_exists(pid)]

    def pad(x, p):
        while len(x) == 100 and len(open("starts").read()) < 2:
            time.sleep(0.01)
        if len(x) >= 100 and (time.sleep(0.2 * (len(x) == 100)) or others()):
            raise RuntimeError("CUDA error: out of memory")
        return F.pad(x, p)
    """
    done = run_on(tmp_path, source, pads(600), "-j2")
    assert (done.returncode, stored(tmp_path, "run.json")["counts"]) == (0, {"pass": 599}), done.stdout
    assert "ran out of memory with 2 workers; going on with 1" in done.stderr


@pytest.mark.parametrize(("program", "status"), [("ptxas", "pass"), ("helper", "timeout")])
def test_waiting_for_a_compiler_is_no_hang(tmp_path, program, status):
    shutil.copy(shutil.which("sleep"), tmp_path / program)
    source = f"""
    import functools, subprocess
    compiled = functools.cache(lambda: subprocess.run(["./{program}", "3"]))

    def pad(x, p):
        compiled()
        return F.pad(x, p)
    """
    run_on(tmp_path, source, pads(2), "--timeout", 1.5, "--no-shrink")
    assert results(tmp_path)[0]["status"] == status


def test_a_short_run_on_a_slow_device_is_shared(tmp_path):
    run_on(tmp_path, "def pad(x, p):\n    time.sleep(0.1)\n    return F.pad(x, p)", pads(31), "-j3")
    assert len(results(tmp_path)) == len(statuses(tmp_path)) == 30
    assert len({each["worker"] for each in results(tmp_path)}) == 3
