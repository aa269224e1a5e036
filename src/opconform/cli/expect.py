"""`opconform expect`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from opconform.cli import options

DEFAULT_FILE = Path("expectations.toml")


def expect(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A results folder.", show_default=False)
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: expectations.toml.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="List the failing cases themselves, not patterns.")] = False,
    operators: options.Operators = None,
) -> None:
    """Add a run's findings to an expectations file, so that only new failures fail the next run."""
    from opconform.cli.config import configure
    from opconform.cli.messages import warn
    from opconform.expectations.file import Expectations, append_entries
    from opconform.reports.text import plural, printable
    from opconform.results.folder import ResultsFolder

    config = configure(out=folder, expect=output, operators=operators)
    config.settings()
    path, results = config.expect or DEFAULT_FILE, ResultsFolder(config.out, warn)
    results.info()
    failures = [result for result in results.results() if result.status.fails]
    uncovered = {each.case: each for each in (Expectations(path).marked(failures) if path.exists() else failures)}
    uncovered = {case: each for case, each in uncovered.items() if each.known is None or not path.exists()}
    entries: list[dict[str, Any]] = []
    for finding in results.findings():
        if finding.patterns and not exact and any(case in uncovered for case in finding.members):
            entries += [{**pattern, "reason": finding.summary} for pattern in finding.patterns]
            for case in finding.members:
                uncovered.pop(case, None)
    for result in uncovered.values():
        entries.append(
            {"case": result.case, "status": str(result.status), "reason": (result.reason or "").split("\n")[0]}
        )
    if not entries:
        print(printable(f"Nothing to add: {config.out} has no failure that {path} lacks."))
        return
    append_entries(path, entries)
    print(
        printable(f"Added {plural(len(entries), 'pattern')} to {path}. Edit the reasons, then run with --expect {path}")
    )
