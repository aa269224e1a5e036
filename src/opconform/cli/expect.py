"""`opconform expect`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from opconform.cli import options
from opconform.errors import UsageError

DEFAULT_FILE = Path("expectations.toml")


def expect(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A results folder.", show_default=False)
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: expectations.toml.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="List the failing cases themselves, not patterns.")] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Also set the limits of the file's own entries from this run.")
    ] = False,
    operators: options.Operators = None,
) -> None:
    """Record a run's failures and what it checked, so that only what is new or worse fails the next run."""
    from opconform.cli.messages import warn
    from opconform.declaration.registry import OPERATORS
    from opconform.expectations.update import update_file
    from opconform.reports.facts import caveats
    from opconform.reports.text import plural, printable
    from opconform.results.folder import ResultsFolder
    from opconform.results.scope import share_that_ran
    from opconform.runs.config import configure

    config = configure(out=folder, expect=output, operators=operators)
    config.settings()
    path, stored = config.expect or DEFAULT_FILE, ResultsFolder(config.out, warn)
    info, results = stored.info(), list(stored.results())
    if not any(result.status.checked for result in results):
        raise UsageError(f"{config.out} checked nothing, so there is nothing to record")
    if unknown := sorted({result.op for result in results} - OPERATORS.keys()):
        raise UsageError(f"{config.out} has cases of {unknown[0]}; name the file that registers it in --operators")
    for note in caveats(replace(info, simulated=False, regressions=[]), len(results)):
        warn(f"{config.out}: {note}")
    if info.left_out:
        warn(f"{config.out}:{share_that_ran(info, {result.op for result in results})}")
    update = update_file(path, results, stored.findings(), info.seed, exact=exact, measure=measure)
    lines = [f"Accepted: {each}" for each in update.accepted]
    if update.measured:
        lines.append(f"Set the limits of {plural(update.measured, 'pattern')} from {config.out}.")
    if update.added:
        lines.append(
            f"Added {plural(update.added, 'pattern')} to {path}. Edit the reasons, then run with --expect {path}"
        )
    elif update.accepted:
        lines.append(f"Changed the counts in {path}.")
    else:
        recorded = f" {path} now records what was checked." if update.changed else ""
        lines.append(f"Nothing to add: {config.out} has no failure that {path} lacks.{recorded}")
    print(printable("\n".join(lines)))
