"""How soon `standard` catches simulated faults: those in `blind/`, and those of the library.

    python benchmarks/order.py [PLOT.svg]

A run on `sim` gives the time at which each case ends, and a second run does so for the same cases shuffled. Each fault
then meets its operators' cases in that order, until one catches it.
"""

import multiprocessing
import random
import sys
import time
import warnings
from collections import Counter, defaultdict
from pathlib import Path

from plots import step_plot

from opconform.engine.pool import WorkerPool
from opconform.engine.settings import CheckSettings
from opconform.runs.plan import Plan
from opconform.suites.targets import Selection

SETTINGS = CheckSettings(repeat=1)  # as in a run of so many cases
SHARES = (0.01, 0.02, 0.05, 0.1, 0.25, 1)
NEVER = float("inf")
#: By the order's name and the operator: each task, with the share of the run's time that has passed at its end.
SCHEDULES = {}


def schedule(tasks):
    with WorkerPool(["sim"], SETTINGS) as pool:
        pool.start()
        began = time.perf_counter()
        ends = [time.perf_counter() - began for _ in pool.run(tasks)]
    by_operator = defaultdict(list)
    for task, end in zip(tasks, ends, strict=True):  # workers finish a little out of turn
        by_operator[task.op].append((task, end / ends[-1]))
    return by_operator


def load_faults():
    import blind.others
    import blind.windows  # noqa: F401
    import torch

    from opconform.faults.library import faults

    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # torch's, of deprecated operators
    return faults()


def first_catch_of(order, fault):
    """The share of the time, and the share of that operator's cases."""
    from opconform.faults.trials import first_catch

    turns = [
        (end, number / len(SCHEDULES[order][op]), task)
        for op in fault.ops
        for number, (task, end) in enumerate(SCHEDULES[order][op], 1)
    ]
    turns.sort(key=lambda turn: turn[0])
    return next((turn[:2] for turn in turns if first_catch(SETTINGS, fault.name, [turn[2].payload])), (NEVER, NEVER))


def catches(order, is_blind, part, parts):
    chosen = [fault for fault in load_faults() if (fault.kind == "blind") == is_blind]
    return {fault.name: first_catch_of(order, fault) for fault in chosen[part::parts]}


def table_row(shares):
    counts = Counter(limit for share in shares for limit in SHARES if share <= limit)
    return ", ".join(f"{counts[limit] / len(shares):.0%} at {limit:.0%}" for limit in SHARES)


def main(plot=None):
    plan = Plan()
    plan.add_suite("standard", Selection())
    tasks = list(plan.tasks())
    SCHEDULES.update(best=schedule(tasks), shuffled=schedule(random.Random(0).sample(tasks, len(tasks))))
    curves, parts = {}, 16
    for label, order, is_blind in (
        ("blind faults", "best", True),
        ("blind faults, with the cases shuffled", "shuffled", True),
        ("faults of the library", "best", False),
    ):
        with multiprocessing.get_context("fork").Pool() as pool:
            found = pool.starmap(catches, [(order, is_blind, part, parts) for part in range(parts)], chunksize=1)
        found = {name: shares for each in found for name, shares in each.items()}
        curves[f"{len(found)} {label}"] = of_time = [each for each, _ in found.values()]
        print(f"{label} ({len(found)}, simulated)")
        print(f"  by share of the time: {table_row(of_time)}")
        print(f"  by share of the operator's cases: {table_row([each for _, each in found.values()])}")
        print(f"  never caught: {', '.join(sorted(name for name in found if found[name][0] == NEVER)) or 'none'}")
    if plot:
        Path(plot).write_text(step_plot(curves, "Share of the time of standard on sim", "Simulated faults caught"))


if __name__ == "__main__":
    main(*sys.argv[1:])
