"""`opconform fuzz`."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from opconform.cli import options
from opconform.cli.messages import warn
from opconform.cli.starting import replacing_a_run
from opconform.errors import UsageError

if TYPE_CHECKING:
    from opconform.engine.messages import Task
    from opconform.suites.targets import Selection

#: If this many draws in a row give no new case that the filters select, there is none.
FRUITLESS_DRAWS = 5000


def fuzz(
    backend: options.Backend = None,
    time: Annotated[str, typer.Option("--time", metavar="TIME", help="How long to go on, such as 90s or 1h.")] = "10m",
    out: options.Out = None,
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    check_strides: options.CheckStrides = None,
    allow: options.Allow = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Seed of the cases and their data. Default: a new one.")
    ] = None,
    jobs: options.Jobs = None,
    timeout: options.Timeout = None,
    expect: options.Expect = None,
    baseline: options.Baseline = None,
    shrink: options.Shrink = None,
    shrink_time: options.ShrinkTime = None,
) -> None:
    """Check a backend on fresh random cases until the time is up."""
    from opconform.runs.config import configure, parse_time_limit
    from opconform.runs.run import Run

    with replacing_a_run(out):
        seconds = parse_time_limit(time)
        config = configure(
            targets=["fuzz"],
            backend=backend,
            out=out,
            op=op,
            dtype=dtype,
            check_strides=check_strides,
            allow=allow,
            seed=random.randrange(10**6) if seed is None else seed,
            jobs=jobs,
            timeout=timeout,
            expect=expect,
            baseline=baseline,
            shrink=shrink,
            shrink_time=shrink_time,
        )
        run, tasks = Run(config, warn), _tasks(config.seed, config.selection())
        if (first := next(tasks, None)) is None:
            raise UsageError("nothing to check: no operator's parameter space has what --op and --dtype select")
        run.console.print(f"Fuzzing for {time} with --seed {config.seed}")
        raise typer.Exit(run.run_stream(itertools.chain([first], tasks), seconds))


def _tasks(seed: int, selection: Selection) -> Iterator[Task]:
    from opconform.engine.messages import Task
    from opconform.suites.generate import fresh_cases

    source = fresh_cases(seed, selection.ops)
    seen: set[int] = set()
    while True:
        drawn = itertools.islice(source, FRUITLESS_DRAWS)
        case = next((each for each in drawn if each in selection and hash(each.id) not in seen), None)
        if case is None:
            return
        seen.add(hash(case.id))
        yield Task.of(case, "fuzz")
