"""opconform's cost as ratios to baselines that run in the same call. Use a machine that is otherwise idle.

    python benchmarks/speed.py [large] [small] [start] [scaling] [suites]

Times are of whole processes, start-up included. Memory is the peak of the resident sizes summed over all processes.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from workloads import case_line, small_calls

OPCONFORM = [sys.executable, "-m", "opconform"]
BASELINE = [sys.executable, str(Path(__file__).with_name("baselines.py"))]
SMALL = 20_000
MIB = 2**20


class Usage(NamedTuple):
    seconds: float
    memory: float  # MiB
    main_memory: float


def measure(command, folder):
    start, total, main, family, polls = time.perf_counter(), 0, 0, [], 0
    process = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            family = process.children(recursive=True) if polls % 10 == 0 else family
            own = process.memory_info().rss
            total, main = max(total, own + sum(each.memory_info().rss for each in family)), max(main, own)
        polls += 1
        time.sleep(0.005 if polls < 100 else 0.04)
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}")
    return Usage(time.perf_counter() - start, total / MIB, main / MIB)


def run_cases(folder, lines):
    (folder / "work.cases").write_text("\n".join(lines))
    return measure([*OPCONFORM, "run", "work.cases", "--backend", "cpu"], folder)


def times(ours, theirs):
    return f"({ours.seconds:.1f} s, {theirs.seconds:.1f} s)"


def run_small(folder, count):
    return run_cases(folder, [case_line(*call) for call in small_calls(count)])


def large(folder):
    listed = subprocess.check_output([*OPCONFORM, "list", "torch-npu", "--op", "group_norm"], text=True)
    ours = run_cases(folder, [line for line in listed.splitlines() if line.endswith(", 32)")])
    theirs = measure([*BASELINE, "large"], folder)
    print(f"30 large group norms: {theirs.seconds / ours.seconds:.1f}x faster {times(ours, theirs)}")
    print(f"  in {ours.memory / theirs.memory:.2f} of the memory ({ours.memory:.0f} MiB, {theirs.memory:.0f} MiB)")


def small(folder):
    ours, theirs = run_small(folder, SMALL), measure([*BASELINE, "small", str(SMALL)], folder)
    print(f"{SMALL} small cases: {ours.seconds / theirs.seconds:.2f}x a bare loop {times(ours, theirs)}")


def start(folder):
    def best(*command):
        return min(measure(list(command), folder).seconds for _ in range(3))

    measure([*OPCONFORM, "run", "smoke", "--backend", "sim:pad-gather", "--out", "few"], folder)
    torch = best(sys.executable, "-c", "import torch")
    for words in (["--help"], ["report", "few"], ["diff", "few", "few"]):
        print(f"{words[0]}: {best(*OPCONFORM, *words) / torch:.2f} of importing torch ({torch:.2f} s)")


def scaling(folder):
    few, many = run_small(folder, SMALL // 2), run_small(folder, SMALL * 5)
    print(f"10x the cases: {many.seconds / few.seconds:.1f}x the time {times(few, many)}")
    print(f"  the main process holds {few.main_memory:.0f} MiB, then {many.main_memory:.0f} MiB")


def suites(folder):
    for suite in ("smoke", "standard"):
        print(f"{suite} on sim: {measure([*OPCONFORM, 'run', suite, '--backend', 'sim'], folder).seconds:.0f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, small, start, scaling, suites)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
