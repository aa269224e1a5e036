"""`opconform diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from opconform.cli.messages import say, warn


def diff(
    old_dir: Annotated[Path, typer.Argument(metavar="OLD_DIR", help="The results to compare with.")],
    new_dir: Annotated[Path, typer.Argument(metavar="NEW_DIR", help="The results after the change.")],
    limit: Annotated[int, typer.Option(metavar="N", min=0, help="Entries in each list; 0 for all. Default: 20.")] = 20,
) -> None:
    """Show what broke and what was fixed between two runs.

    Exit status: 0, nothing broke; 1, something did; 2, bad input, or the new run is too incomplete to tell.
    """
    from opconform.reports.diff import diff_conclusion, diff_sections
    from opconform.reports.facts import gaps
    from opconform.reports.text import SIMULATED
    from opconform.results.diff import Kind, compare_results
    from opconform.results.folder import ResultsFolder

    old, new = ResultsFolder(old_dir, warn), ResultsFolder(new_dir, warn)
    old_info, new_info = old.info(), new.info()
    found = compare_results(old.results(), new.results())
    lacking = gaps(new_info, found.new_total) + ["Nothing was checked."] * (not found.new_checked)
    for path, notes in ((old_dir, gaps(old_info, found.old_total)), (new_dir, lacking)):
        for note in notes:
            warn(f"{path}: {note}")
    if not found.shared:
        warn("the two runs have no case in common")
    for heading, colour, lines in diff_sections(found, old_info, new_info, limit):
        say(heading, colour)
        print("".join(f"  {line}\n" for line in lines))
    status = 1 if found.changes[Kind.BROKE] else 2 if lacking else 0
    say(diff_conclusion(found), ("green", "red", "yellow")[status])
    if status == 2:
        say("No verdict: the new run lacks results that could have broken.", "yellow")
    if old_info.simulated or new_info.simulated:
        say(SIMULATED, "yellow")
    raise typer.Exit(status)
