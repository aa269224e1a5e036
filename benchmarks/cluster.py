"""How a Dask run scales, on simulated devices that sleep for each call and use no processor.

    python benchmarks/cluster.py [checking] [shrinking] [WORKERS ...]

The scheduler and its workers live in this process and talk over loopback. Each worker has a kernel process of its own.
Checking is timed from when the last worker has finished its first call, which leaves out the start of so many
processes on one machine. Shrinking is timed from its first call to its last.
"""

import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

WORKERS = (1, 4, 16, 64)
CALL_SECONDS = 0.25
CASES_PER_WORKER = 240
#: For shrinking: so many cases of one fault.
FAILURES = 400
#: Each Dask worker would watch this one process for itself, and together they would take a whole core.
WITHOUT_MONITORS = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "1h",
    "distributed.worker.memory.monitor-interval": "1h",
}
KERNELS = """import os, time
import torch.nn.functional as F

def pad(input, pad):
    began = time.time()
    time.sleep({seconds})
    with open({log!r}, "a") as log:
        print(began, time.time(), os.getpid(), file=log)
    return F.pad(input, pad) + ({faulty} and input.shape[-1] > 16)
"""


def calls_of_a_run(address, count, *, faulty):
    """The start, the end and the process of each call, and the findings."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "sleepy.py").write_text(KERNELS.format(seconds=CALL_SECONDS, log=f"{folder}/log", faulty=faulty))
        line = f"pad(f32[1 + n % 5, 17 + n // 5], (1,1)) for n in range({count})"
        options = ["--backend", "sleepy.py", "--scheduler", address, "--repeat", "1", "--shrink-time", "1h"]
        done = subprocess.run(
            [sys.executable, "-m", "opconform", "run", line, *options], cwd=folder, capture_output=True
        )
        if done.returncode != faulty:
            sys.exit(done.stderr.decode())
        calls = sorted(tuple(map(float, each.split())) for each in (folder / "log").read_text().splitlines())
        return calls, json.loads((folder / "opconform-results" / "findings.json").read_text())


def checking(address, workers):
    calls, _ = calls_of_a_run(address, CASES_PER_WORKER * workers, faulty=False)
    first_ends = {process: end for _, end, process in reversed(calls)}
    began, ended = max(first_ends.values()), max(end for _, end, _ in calls)
    asleep = sum(min(max(end - began, 0), CALL_SECONDS) for _, end, _ in calls)
    share = asleep / workers / (ended - began)
    return f"{share:.0%} of linear ({ended - began:.1f} s, after {began - calls[0][0]:.1f} s of starts)"


def shrinking(address, workers):
    calls, findings = calls_of_a_run(address, FAILURES, faulty=True)
    seconds = calls[-1][1] - calls[FAILURES][0]
    return f"{seconds:.0f} s for {len(calls) - FAILURES} calls, which explain {[each['cases'] for each in findings]}"


def main(words):
    from dask import config
    from distributed import LocalCluster

    config.set(WITHOUT_MONITORS)
    logging.getLogger("distributed").setLevel(logging.ERROR)
    phases = [phase for phase in (checking, shrinking) if phase.__name__ in words] or [checking, shrinking]
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    for workers in [int(word) for word in words if word.isdecimal()] or WORKERS:
        with LocalCluster(n_workers=workers, threads_per_worker=1, processes=False, memory_limit=0, **loopback) as dask:
            for phase in phases:
                print(f"{workers} simulated workers, {phase.__name__}: {phase(dask.scheduler_address, workers)}")


if __name__ == "__main__":
    main(sys.argv[1:])
