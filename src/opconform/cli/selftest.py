"""`opconform selftest`."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated

import typer

from opconform.cli import options
from opconform.errors import UsageError

if TYPE_CHECKING:
    from opconform.cases.model import Case
    from opconform.faults.requests import LibraryKernel
    from opconform.faults.score import Scorer


def selftest(
    targets: options.Targets = None,
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    seed: options.Seed = None,
    jobs: options.Jobs = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Only the library's kernels of this name or kind.")
    ] = None,
    alternatives: Annotated[
        bool, typer.Option("--alternatives", help="Instead, check that the cases pass every correct kernel.")
    ] = False,
    fuzz: Annotated[
        str | None, typer.Option(metavar="TIME", help="Check the correct kernels on random cases for this long.")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Only list the library.")] = False,
) -> None:
    """Say which known kinds of fault these cases would catch. Exits with 1 if they miss one."""
    from opconform.engine.fork_server import warm_up
    from opconform.engine.pool import default_jobs
    from opconform.faults.score import Scorer
    from opconform.runs.config import configure, parse_duration
    from opconform.runs.run import make_plan, with_repeats_for
    from opconform.suites.generate import fresh_cases

    config = configure(targets=targets, op=op, dtype=dtype, seed=seed, jobs=jobs)
    warm_up(backward=True)
    settings, selection = config.settings(), config.selection()
    cases: Iterable[Case] = []
    if fuzz is not None:
        end = time.monotonic() + parse_duration(fuzz)
        timed = itertools.takewhile(lambda _: time.monotonic() < end, fresh_cases(config.seed, selection.ops))
        cases = filter(selection.__contains__, timed)
    elif not list_only:
        plan = make_plan(config, refuse_oversized=False)
        cases, settings = (task.case() for task in plan.tasks()), with_repeats_for(plan, config, settings)
    with closing(Scorer(settings, config.jobs or default_jobs())) as scorer:
        faults, correct = (
            [
                entry
                for entry in entries
                if (selection.ops is None or selection.ops & set(entry.ops))
                and (not only or any(fnmatchcase(word, glob) for glob in only for word in (entry.name, entry.kind)))
            ]
            for entries in scorer.catalogue()
        )
        if list_only:
            print("\n".join(f"{each.name:<48} {each.kind:<15} {each.summary}" for each in (*faults, *correct)))
        elif alternatives or fuzz is not None:
            raise typer.Exit(_check_alternatives(scorer, correct, cases))
        else:
            raise typer.Exit(_score_faults(scorer, faults, cases))


def _score_faults(scorer: Scorer, faults: Sequence[LibraryKernel], cases: Iterable[Case]) -> int:
    from opconform.reports.text import printable
    from opconform.runs.progress import Meter

    if not faults:
        raise UsageError("no fault of the library is selected; `opconform selftest --list` names them")
    catches = {}
    with Meter("trying faults", len(faults)) as meter:
        for entry, result in scorer.catches(faults, cases):
            catches[entry] = result
            meter.show(len(catches), f"{len(catches)} of {len(faults)}")
    missed = [entry for entry in faults if catches[entry] is None]
    for entry in faults:
        if result := catches[entry]:
            print(printable(f"caught  {entry.name}  by {result.case}"))
    for entry in missed:
        print(f"MISSED  {entry.name}  {entry.summary}")
    print()
    kinds, misses = (Counter(entry.kind for entry in entries) for entries in (faults, missed))
    for kind, count in sorted(kinds.items()):
        print(f"{kind:<16}{count - misses[kind]:>4} of {count}")
    print(f"\nCaught {len(faults) - len(missed)} of {len(faults)} simulated faults; missed {len(missed)}.")
    print("`opconform run --backend sim:NAME` shows one at work.")
    return 1 if missed else 0


def _check_alternatives(scorer: Scorer, correct: Sequence[LibraryKernel], cases: Iterable[Case]) -> int:
    from opconform.reports.text import failure_note, plural
    from opconform.results.model import Status

    runs: Counter[str] = Counter()
    alarms: Counter[str] = Counter()
    closest: dict[str, float] = {}
    for name, result in scorer.trials(correct, cases):
        runs[name] += result.status.checked
        closest[name] = max(closest.get(name, 0), result.closeness or 0)
        if result.status.fails or result.status is Status.INVALID:
            alarms[name] += 1
            print(f"{name}: {failure_note(result)}\n", flush=True)
    if not runs.total():
        raise UsageError("nothing was checked: no case is for an operator that a selected kernel implements")
    for name in sorted(runs):
        print(
            f"{name:<32}{runs[name]:>8,} cases, {alarms[name]} false alarms, at most {closest[name]:.2f} of the bound"
        )
    print(
        f"\n{plural(alarms.total(), 'false alarm')} in {runs.total():,} runs of {plural(len(runs), 'correct kernel')}."
    )
    return 1 if alarms else 0
