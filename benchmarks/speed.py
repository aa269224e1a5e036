"""opconform's cost as ratios to baselines that run in the same call. Use a machine that is otherwise idle.

    python benchmarks/speed.py [large] [small] [matmul] [attention] [start] [scaling] [suites]

Times are of whole processes, start-up included. Memory is the peak of the resident sizes summed over all processes.
The release that is measured beside this checkout comes from its git history.
"""

import os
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
RELEASE = "ef950f7"
SMALL = 20_000
MATRIX = 4096
KEYS, HEADS, HEAD_SIZE = 4096, 8, 64
MIB = 2**20


class Usage(NamedTuple):
    seconds: float
    memory: float  # MiB
    main_memory: float


def measure(command, folder, **variables):
    start, total, main, family, polls = time.perf_counter(), 0, 0, [], 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(command, cwd=folder, env=os.environ | variables, **quiet)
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


def released(folder):
    """The variables that make a command run the release."""
    if not (folder / "src").exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=Path(__file__).parent.parent)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", "src"], cwd=folder, check=True)
    return {"PYTHONPATH": str(folder / "src")}


def run_cases(folder, lines, **variables):
    (folder / "work.cases").write_text("\n".join(lines))
    return measure([*OPCONFORM, "run", "work.cases", "--backend", "cpu"], folder, **variables)


def times(ours, theirs):
    return f"({ours.seconds:.1f} s, {theirs.seconds:.1f} s)"


def compare(work, ours, baselines):
    print(f"{work}: {ours.seconds:.1f} s, {ours.memory:,.0f} MiB")
    for name, theirs in baselines.items():
        shares = f"{ours.seconds / theirs.seconds:.2f} of the time and {ours.memory / theirs.memory:.2f} of the memory"
        print(f"  {shares} of {name} ({theirs.seconds:.1f} s, {theirs.memory:,.0f} MiB)", flush=True)


def beside_the_release(folder, lines):
    """The best of three runs of each, in turns."""
    rounds = [(run_cases(folder, lines), run_cases(folder, lines, **released(folder))) for _ in range(3)]
    return map(min, zip(*rounds))


def small_lines(count):
    return [case_line(*call) for call in small_calls(count)]


def large(folder):
    listed = subprocess.check_output([*OPCONFORM, "list", "torch-npu", "--op", "group_norm"], text=True)
    ours, release = beside_the_release(folder, [line for line in listed.splitlines() if line.endswith(", 32)")])
    compare("30 large group norms", ours, {RELEASE: release, "torch_npu's way": measure([*BASELINE, "large"], folder)})


def small(folder):
    ours, release = beside_the_release(folder, small_lines(SMALL))
    bare = measure([*BASELINE, "small", str(SMALL)], folder)
    compare(f"{SMALL:,} small cases", ours, {RELEASE: release, "a bare loop": bare})


def beside_assert_close(folder, op, *shapes):
    line = case_line(op, shapes, {})
    theirs = measure([*BASELINE, "one", op, *(",".join(map(str, shape)) for shape in shapes)], folder)
    compare(line, run_cases(folder, [line]), {"a float64 assert_close": theirs})


def matmul(folder):
    beside_assert_close(folder, "matmul", *[(MATRIX, MATRIX)] * 2)


def attention(folder):
    for keys in (KEYS, 2 * KEYS, 4 * KEYS):
        beside_assert_close(folder, "scaled_dot_product_attention", *[(1, HEADS, keys, HEAD_SIZE)] * 3)


def start(folder):
    def best(*command):
        return min(measure(list(command), folder).seconds for _ in range(3))

    measure([*OPCONFORM, "run", "smoke", "--backend", "sim:pad-gather", "--out", "few"], folder)
    torch = best(sys.executable, "-c", "import torch")
    for words in (["--help"], ["report", "few"], ["diff", "few", "few"]):
        print(f"{words[0]}: {best(*OPCONFORM, *words) / torch:.2f} of importing torch ({torch:.2f} s)")


def scaling(folder):
    few, many = (run_cases(folder, small_lines(count)) for count in (SMALL // 2, SMALL * 5))
    print(f"10x the cases: {many.seconds / few.seconds:.1f}x the time {times(few, many)}")
    print(f"  the main process holds {few.main_memory:.0f} MiB, then {many.main_memory:.0f} MiB")


def suites(folder):
    for suite in ("smoke", "standard"):
        command = [*OPCONFORM, "run", suite, "--backend", "sim"]
        release = measure(command, folder, **released(folder))
        for cache in ("empty", "filled"):
            ours = measure(command, folder, XDG_CACHE_HOME=str(folder / f"cache for {suite}"))
            compare(f"{suite} on sim, with the cache {cache}", ours, {RELEASE: release})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, small, matmul, attention, start, scaling, suites)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
