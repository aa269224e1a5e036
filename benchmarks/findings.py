"""How well failures are turned into findings, over the library of simulated faults.

Each fault becomes a kernels file. It runs its witness, and an even sample of up to 700 of `standard`'s cases for its
operators, without the heaviest. A fault counts as a success if it gives
exactly one finding, whose tensors hold at most 64 elements (or no more than its witness's, where the trigger needs
more), and whose script exits with 1, and with 0 once the file holds the fixed kernel.

    python benchmarks/findings.py WORK_DIR [NAME_GLOB ...]
    python benchmarks/findings.py WORK_DIR --sets FIRST_SEED COUNT    # six faults at once; see fault_sets.py

Runs are kept in WORK_DIR, so that a second call repeats only the shrinking.
"""

import math
import random
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import fault_sets

from opconform.engine.fork_server import shut_down, warm_up
from opconform.engine.messages import Task
from opconform.engine.pool import WorkerPool
from opconform.engine.settings import CheckSettings
from opconform.engine.supervision import ask_once
from opconform.faults.library import alternatives, faults
from opconform.language import parse_case
from opconform.results.folder import ResultsFolder
from opconform.results.run_info import RunInfo
from opconform.suites.targets import Selection, load_target
from opconform.triage.findings import Triage
from opconform.triage.requests import TryScript

SETTINGS = CheckSettings()
SAMPLE, HEAVY = 700, 500_000
KERNELS = "from opconform.faults.library import correct_kernel, get_variant\nfault = get_variant({name!r})\n"
FAULTY = KERNELS + "globals().update(fault.kernels())\n"
FIXED = KERNELS + "globals().update({{op: correct_kernel(op) for op in fault.ops}})\n"


def largest_tensor(line):
    calls = parse_case(line).calls
    return max(
        size
        for call in calls
        for size in (math.prod(call.output_shape or ()), *(t.numel for t in call.tensors.values()))
    )


def judge(fault, tasks, work):
    kernels, folder = work / f"{fault.name}.py", ResultsFolder(work / fault.name)
    kernels.write_text(FAULTY.format(name=fault.name))
    # A kernels file sees no NPU formats. Those faults run as sim:NAME, and their scripts cannot be tried fixed.
    by_file = fault.kind != "npu-format"
    with WorkerPool([str(kernels) if by_file else f"sim:{fault.name}"], SETTINGS, jobs=1) as pool, folder.locked():
        if not (folder.has_run() and folder.info().complete):
            pool.start()
            folder.start(RunInfo(pool.backends[0]))
            cases = [task for op in fault.ops for task in tasks[op] if task.work < HEAVY]
            sample = cases[:: math.ceil(len(cases) / SAMPLE)]
            folder.write_results(pool.run([*sample, Task.of(parse_case(fault.witness))]))
            folder.write_info(RunInfo(pool.backends[0], complete=True))
        folder.clear_derived()
        findings = Triage(folder, pool, SETTINGS, 60).run(lambda done, total: None)
        folder.write_findings(findings)
    if len(findings) != 1:
        return f"{len(findings)} findings"
    [finding] = findings
    if largest_tensor(finding.case) > max(64, largest_tensor(fault.witness)):
        return f"too large: {finding.case}"
    if finding.repro is None:  # one is offered only after it has exited with 1
        return "no script"
    kernels.write_text(FIXED.format(name=fault.name))
    script = (folder.path / finding.repro).read_text()
    outcome = ask_once(TryScript(script), SETTINGS) if by_file else "passed"
    return "ok" if outcome == "passed" else f"the script {outcome} on the fixed kernel"


def main(work, *globs):
    library = {fault.implementation.__module__ for fault in (*faults(), *alternatives())}
    warm_up(*library, backward=True)
    Path(work).mkdir(parents=True, exist_ok=True)
    if globs[:1] == ("--sets",):
        first, count = map(int, globs[1:])
        fault_sets.main(Path(work).resolve(), range(first, first + count))
        return shut_down()
    chosen = [fault for fault in faults() if not globs or any(fnmatchcase(fault.name, glob) for glob in globs)]
    tasks = {op: [] for fault in chosen for op in fault.ops}
    for case, _ in load_target("standard", Selection(frozenset(tasks))):
        tasks.get(case.last.op, []).append(Task.of(case))
    random.Random(0).shuffle(chosen)  # so that a run cut short is still a fair sample
    successes = 0
    for fault in chosen:
        verdict = judge(fault, tasks, Path(work).resolve())
        successes += verdict == "ok"
        print(f"{fault.name:<60} {verdict}", flush=True)
    print(f"{successes} of {len(chosen)} simulated faults gave one small finding with a working script")
    shut_down()


if __name__ == "__main__":
    main(*sys.argv[1:])
