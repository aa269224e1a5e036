"""Findings where a backend has six faults at once in two operators. `findings.py --sets` runs it.

Each set holds a crash, a precision fault and four other faults of the library, drawn at random. A case really has a
fault if it fails with that fault alone, so faults that depend on earlier calls or on luck are left out. A finding is
of the fault that its smallest case has. A fault that no case shows alone is hidden, and needs no finding.
"""

import math
import random
from collections import Counter
from pathlib import Path

from mixed_kernels import CRASHES

from opconform.engine.messages import Task
from opconform.engine.pool import WorkerPool
from opconform.engine.settings import CheckSettings
from opconform.faults.library import faults
from opconform.language import parse_case
from opconform.results.folder import ResultsFolder
from opconform.results.model import Status
from opconform.results.run_info import RunInfo
from opconform.suites.targets import Selection, load_target
from opconform.triage.findings import Triage

SETTINGS = CheckSettings(repeat=1)
SAMPLE, HEAVY, SECONDS = 500, 500_000, 60
LEFT_OUT = ("npu-format", "state", "race", "low-precision")
#: The library's faults that a lower precision explains.
PRECISION = (
    "conv-transpose1d-dw-uses-tf32",
    "conv2d-depthwise-uses-tf32",
    "conv2d-f16-dx-accumulates-in-half",
    "max-pool2d-f16-dx-accumulates-in-half",
    "pad-replicate-bf16-dx-accumulates-in-half",
)
KERNELS = """import sys
sys.path.insert(0, {folder!r})
from mixed_kernels import mixed_kernel
globals().update({{op: mixed_kernel(op, names) for op, names in {names!r}.items()}})
"""


def draw(seed):
    """Six pairs of an operator and a fault: the crash first, and the precision fault last."""
    rng, plain = random.Random(seed), {}
    for fault in faults():
        for op in fault.ops if fault.kind not in LEFT_OUT else ():
            plain.setdefault(op, []).append(fault.name)
    precision = rng.choice([fault for fault in faults() if fault.name in PRECISION])
    first = precision.ops[0]
    second = rng.choice(sorted(op for op, names in plain.items() if len(names) >= 4 and op != first))
    chosen = [(first, name) for name in rng.sample(plain[first], 2)]
    chosen += [
        (second, name) for name in rng.sample([each for each in plain[second] if (first, each) not in chosen], 2)
    ]
    return [(rng.choice([first, second]), rng.choice(list(CRASHES))), *chosen, (first, precision.name)]


def sample_of(op):
    cases = [case for case, _ in load_target("standard", Selection(frozenset([op]))) if case.last.op == op]
    tasks = [task for task in map(Task.of, cases) if task.work < HEAVY]
    return tasks[:: math.ceil(len(tasks) / SAMPLE)]


def pool_with(pairs, path):
    names = {op: [name for each, name in pairs if each == op] for op, _ in pairs}
    path.write_text(KERNELS.format(folder=str(Path(__file__).parent), names=names))
    return WorkerPool([str(path)], SETTINGS)


def stored_run(pool, tasks, path):
    folder = ResultsFolder(path)
    with folder.locked():
        if not (folder.has_run() and folder.info().complete):
            pool.start()
            folder.start(RunInfo(pool.backends[0]))
            folder.write_results(pool.run(tasks))
            folder.write_info(RunInfo(pool.backends[0], complete=True))
        pool.release()
    return folder


def judge(seed, work):
    """Counts for the whole table, and a line for each thing that fell short."""
    pairs = draw(seed)
    witnesses = [parse_case(fault.witness) for fault in faults() if fault.name in [name for _, name in pairs]]
    tasks = {op: sample_of(op) + [Task.of(case) for case in witnesses if case.last.op == op] for op in dict(pairs)}
    with pool_with(pairs, work / f"set{seed}.py") as pool:
        folder = stored_run(pool, [task for each in tasks.values() for task in each], work / f"set{seed}")
        folder.clear_derived()
        findings = Triage(folder, pool, SETTINGS, SECONDS).run(lambda done, total: None)
        folder.write_findings(findings)
    failed = {result.case for result in folder.results() if result.status.fails}
    has = {}
    for op, name in pairs:
        smallest = [parse_case(each.case) for each in findings if each.result.op == op]
        with pool_with([(op, name)], work / "alone.py") as pool:
            results = list(stored_run(pool, tasks[op], work / f"set{seed}-{op}-{name}").results())
            pool.start()
            results += pool.run(map(Task.of, smallest))
        has[name] = {result.case for result in results if result.status.fails}
    return score(findings, failed, has)


def score(findings, failed, has):
    crash, *_, precision = has
    owners, right, notes = [], 0, []
    for finding in findings:
        shown = [name for name in has if finding.case in has[name] and finding.explained]
        is_crash = finding.result.status is Status.CRASH
        shown = [name for name in shown if (name == crash) == is_crash]
        owners.append(owner := max(shown, key=lambda name: len(has[name] & set(finding.members)), default=None))
        right += (count := len(has.get(owner, set()) & set(finding.members)))
        if count < (cases := len(set(finding.members))):
            notes.append(f"{cases - count} of {cases} cases lack {owner}: {finding.case}")
    visible = [name for name in has if (has[name] & failed).difference(*(has[each] for each in has if each != name))]
    notes += [f"{owners.count(name)} findings of {name}" for name in visible if not 1 <= owners.count(name) <= 2]
    counts = {
        "failing cases": len(failed),
        "under a fault that they have": right,
        "faults that show": len(visible),
        "with one finding": sum(owners.count(name) == 1 for name in visible),
        "with two": sum(owners.count(name) == 2 for name in visible),
        "sets": 1,
        "with the crash first": crash not in visible or owners[0] == crash,
        "with precision last": precision not in visible or owners[-1] == precision,
    }
    return Counter(counts), notes


def main(work, seeds):
    totals = Counter()
    for seed in seeds:
        counts, notes = judge(seed, work)
        totals += counts
        print(f"set {seed}: {', '.join(f'{count:d} {name}' for name, count in counts.items())}", flush=True)
        print("".join(f"    {note}\n" for note in notes), end="", flush=True)
    print(f"In all, on simulated faults: {', '.join(f'{count:,} {name}' for name, count in totals.items())}")
