"""`opconform report`."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from opconform.cli.messages import say, warn
from opconform.cli.starting import replacing_a_run
from opconform.errors import UsageError


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="A results folder, or the shards of a run.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where to write. Default: DIR itself, or opconform-results for several."),
    ] = None,
    gate: Annotated[bool, typer.Option("--gate", help="Exit as the run does: 1 if it does not conform.")] = False,
) -> None:
    """Rebuild the reports from stored results, or merge shards.

    Exit status: 0, the reports cover a whole run, whatever its verdict; 2, bad input, or results are missing.
    """
    from dataclasses import replace

    from opconform.reports.facts import caveats, gaps
    from opconform.reports.text import plural, printable
    from opconform.reports.write import write_reports
    from opconform.results.folder import DEFAULT_FOLDER, HTML, ResultsFolder
    from opconform.results.merge import Part, choose_parts, merge, missing_shards

    def read_parts() -> list[Part]:
        return choose_parts([Part.read(ResultsFolder(path, warn)) for path in folders], warn)

    sources = {path.resolve() for path in folders}
    if len(sources) == 1 and (out is None or out.resolve() in sources):
        parts = read_parts()
        target, info, summary = parts[0].folder, parts[0].info, parts[0].summary
        with target.locked():
            write_reports(target, info, summary)
        info = replace(info, shard=None, missing_shards=missing_shards(parts))  # one shard is no verdict on the run
    else:
        target = ResultsFolder(out or DEFAULT_FOLDER, warn)
        if target.path.resolve() in sources:
            raise UsageError(f"{target.path} is one of the folders to merge; give --out another folder")
        if out is None and target.has_run():
            raise UsageError(f"{target.path} already holds a run; say with --out where the merged results go")
        # A merge that fails is a run that failed to start. A copy that fails is only bad input.
        with replacing_a_run(target.path) if len(sources) > 1 else nullcontext():
            parts = read_parts()
            with target.locked():
                info, summary = merge(parts, target, warn)
                write_reports(target, info, summary)

    status, verdict = summary.verdict(info)
    merged = f" from {len(parts)} folders" if len(parts) > 1 else ""
    print(printable(f"{plural(summary.total, 'case')}{merged}. Report: {target.path / HTML}"))
    for part in parts:
        if len(parts) > 1 and not part.finished:
            warn(f"{part.folder.path} is incomplete, with {part.summary.total:,} of {part.info.planned:,} results")
    say(verdict, "red" if status else "green")
    for note in caveats(info, summary.total):
        say(note, "yellow")
    if gaps(info, summary.total) or not summary.checked_anything:
        raise typer.Exit(2)
    raise typer.Exit(status if gate else 0)
