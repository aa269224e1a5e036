"""`opconform run`."""

from __future__ import annotations

import re
from typing import Annotated

import typer

from opconform.cli import options
from opconform.cli.messages import warn
from opconform.cli.starting import replacing_a_run
from opconform.errors import UsageError

MAX_SHARDS = 10_000


def run(
    targets: options.Targets = None,
    backend: options.Backend = None,
    out: options.Out = None,
    op: options.Ops = None,
    dtype: options.Dtypes = None,
    check: Annotated[
        str | None, typer.Option(metavar="bounds|rtol", help="Our per-element bounds (default), or torch_npu's rule.")
    ] = None,
    prec: Annotated[float | None, typer.Option(help="For --check rtol. Default: 1e-4.")] = None,
    prec16: Annotated[float | None, typer.Option(help="For --check rtol on half types. Default: 1e-3.")] = None,
    check_strides: options.CheckStrides = None,
    allow: options.Allow = None,
    seed: options.Seed = None,
    repeat: Annotated[
        int | None, typer.Option(metavar="N", help="Runs of each call, to show races. Default: 2; 1 above 5,000 cases.")
    ] = None,
    jobs: options.Jobs = None,
    timeout: options.Timeout = None,
    expect: options.Expect = None,
    baseline: options.Baseline = None,
    metrics: options.Metrics = None,
    standards: options.Standards = None,
    operators: options.Operators = None,
    shrink: options.Shrink = None,
    shrink_time: options.ShrinkTime = None,
    max_failures: Annotated[
        int | None, typer.Option(metavar="N", help="Stop checking after N failures, and shrink them.")
    ] = None,
    time: Annotated[
        str | None, typer.Option("--time", metavar="TIME", help="Check as much as fits, such as in 90s or 5m.")
    ] = None,
    max_elements: Annotated[
        int | None, typer.Option(metavar="N", help="Leave out the cases that have a larger tensor.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Run the Ith of N parts of equal cost.")] = None,
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    skip_oversized: Annotated[
        bool, typer.Option("--skip-oversized", help="Skip, not refuse, your cases that exceed this machine's memory.")
    ] = False,
) -> None:
    """Check a backend against the CPU."""
    from opconform.runs.config import configure
    from opconform.runs.run import Run, make_plan

    with replacing_a_run(out):
        config = configure(
            targets=targets,
            backend=backend,
            out=out,
            op=op,
            dtype=dtype,
            check=check,
            prec=prec,
            prec16=prec16,
            check_strides=check_strides,
            allow=allow,
            seed=seed,
            repeat=repeat,
            jobs=jobs,
            timeout=timeout,
            expect=expect,
            baseline=baseline,
            metrics=metrics,
            standards=standards,
            operators=operators,
            shrink=shrink,
            shrink_time=shrink_time,
            max_failures=max_failures,
            time=time,
            max_elements=max_elements,
        )
        limits = config.limits()
        part = None if shard is None else _parse_shard(shard)
        this_run = Run(config, warn, scheduler)
        plan = make_plan(config, refuse_oversized=not (skip_oversized or scheduler))
        raise typer.Exit(this_run.run_plan(plan, limits, shard=part, resume=resume))


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]) <= MAX_SHARDS:
        raise UsageError(f"--shard takes I/N with 1 <= I <= N <= {MAX_SHARDS}, such as 1/4; not {text!r}")
    return int(match[1]), int(match[2])
