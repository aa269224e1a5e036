"""`opconform watch`."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opconform.cli import options
from opconform.cli.messages import warn
from opconform.cli.starting import replacing_a_run


def watch(
    program: options.Program,
    backend: Annotated[
        str | None,
        typer.Option(metavar="B", help="Give the calls to this backend or FILE.py. Default: judge the program's own."),
    ] = None,
    out: options.Out = None,
    calls: Annotated[
        str | None, typer.Option(metavar="N|all", help="Calls of each layer to judge. Default: 3; all with --steps.")
    ] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="A-B", help="Only these steps, counted from 1, such as 5, 100-102 or 100-.")
    ] = None,
    modules: Annotated[
        list[str] | None,
        typer.Option("--modules", "--module", metavar="GLOB", help="Only these layers, and those inside them."),
    ] = None,
    op: options.Ops = None,
    allow: options.Allow = None,
    expect: options.Expect = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="B", help="Another backend. What it fails alike is inherited.")
    ] = None,
    metrics: options.Metrics = None,
    standards: options.Standards = None,
    operators: options.Operators = None,
    jobs: options.Jobs = None,
    timeout: options.Timeout = None,
    shrink: options.Shrink = None,
    shrink_time: options.ShrinkTime = None,
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as for python -m.")] = False,
) -> None:
    """Run a Python program, judge its calls on their real values, and name the layer that is wrong.

    Exit status: the program's own if that is not 0. Otherwise 0, every judged call is right; 1, one is not; 2, bad
    input, or nothing was judged.
    """
    from opconform.program import Program
    from opconform.runs.config import configure, default_out
    from opconform.runs.watch import WatchRun
    from opconform.watching.selection import Wanted

    out = _for_this_rank(out or default_out())
    with replacing_a_run(out):
        watched = Program(program[0], program[1:], is_module)
        watched.check_readable()
        config = configure(
            out=out,
            allow=allow,
            expect=expect,
            metrics=metrics,
            standards=standards,
            operators=operators,
            jobs=jobs,
            timeout=timeout,
            shrink=shrink,
            shrink_time=shrink_time,
        )
        # A project's defaults for these are about its suite.
        config = replace(config, targets=[], backend=backend or "cpu", baseline=baseline, op=op or [], dtype=[])
        this_run = WatchRun(config, warn, replays=backend is not None)
        ops = config.selection().ops
        wanted = Wanted.parse(calls, steps, modules or [], None if ops is None else sorted(ops))
        raise typer.Exit(this_run.watch(watched, wanted))


def _for_this_rank(out: Path) -> Path:
    """torchrun and its like start one command for each rank."""
    rank = os.environ.get("RANK", "")
    return out / f"rank{int(rank)}" if rank.isdecimal() and "WORLD_SIZE" in os.environ else out
