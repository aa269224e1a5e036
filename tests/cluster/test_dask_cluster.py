import os
import signal
import subprocess
import sys

import pytest
from cli_tools import opconform, results, start, statuses, stored, wait_for, write_kernels

from opconform.cluster.runner import slots_for

distributed = pytest.importorskip("distributed")

CASES = "pad(f32[n], (1,1)) for n in range(1, 300)"
KERNELS = """
from helper import LIMIT

def pad(x, p):
    if len(x) == 7:
        os.abort()
    while len(x) == 150 and not os.path.exists({go!r}):
        with open({stalled!r}, "w") as file:
            file.write(os.environ["WORKER"])
        time.sleep(0.05)
    return F.pad(x, p) + (len(x) > LIMIT)
"""


@pytest.fixture
def cluster(tmp_path):
    """A stock scheduler and two workers on loopback, which do not start in the kernels' folder."""
    options = {"n_workers": 0, "host": "127.0.0.1", "protocol": "tcp://", "processes": True}
    with distributed.LocalCluster(dashboard_address="127.0.0.1:0", **options) as scheduler:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--nthreads", "1"]
        quiet = {"cwd": "/", "start_new_session": True, "stderr": subprocess.DEVNULL}
        workers = {name: subprocess.Popen(command, env={**os.environ, "WORKER": name}, **quiet) for name in "ab"}
        try:
            wait_for(lambda: len(scheduler.scheduler.workers) == 2)
            yield scheduler.scheduler_address, workers
        finally:
            for worker in workers.values():
                if worker.poll() is None:
                    os.killpg(worker.pid, signal.SIGKILL)
                worker.wait()


def test_lost_worker_loses_no_case_and_verdicts_equal_local_ones(tmp_path, cluster):
    address, workers = cluster
    stalled, go = tmp_path / "stalled", tmp_path / "go"
    (tmp_path / "helper.py").write_text("LIMIT = 290")
    backend = ("--backend", write_kernels(tmp_path, KERNELS.format(go=str(go), stalled=str(stalled))))
    run = start(tmp_path, "run", CASES, *backend, "--scheduler", address, "--shrink-time", "5m")
    names = []
    wait_for(lambda: stalled.exists() and (names.append(stalled.read_text()) or names[-1]))
    os.killpg(workers[names[-1]].pid, signal.SIGKILL)
    go.touch()
    output = run.communicate()[0]
    assert run.returncode == 1, output
    assert "lost the Dask worker" in output
    opconform(tmp_path, "run", CASES, *backend, "--out", "local", "--no-shrink")
    assert len(results(tmp_path)) == 299
    assert statuses(tmp_path) == statuses(tmp_path, "local")
    wrong = next(each for each in stored(tmp_path, "findings.json") if each["result"]["status"] == "wrong")
    assert wrong["needs"] == ["width 291 or more"]
    assert str(tmp_path / "kernels.py") in (tmp_path / "opconform-results" / wrong["repro"]).read_text()
    refused = opconform(tmp_path, "run", CASES, "--backend", "npu", "--scheduler", address)
    assert (refused.returncode, '--resources "npu:0=1"' in refused.stderr) == (2, True)


def test_resources_say_which_device_a_worker_has():
    workers = {
        "a": {"host": "x", "nthreads": 2, "resources": {"npu:0": 1, "npu:1": 1}},
        "b": {"host": "y", "nthreads": 1, "resources": {"cuda:3": 1, "MEMORY": 9e9}},
    }

    def devices(backend):
        return [(slot.address, slot.backend) for slot in slots_for(backend, workers)]

    assert devices("npu") == devices("npu:all") == [("a", "npu:0"), ("a", "npu:1")]
    assert devices("npu:1") == [("a", "npu:1")]
    assert devices("cuda") == [("b", "cuda:3")]
    assert devices("xpu") == []
    assert devices("cpu") == [("a", "cpu"), ("a", "cpu"), ("b", "cpu")]
