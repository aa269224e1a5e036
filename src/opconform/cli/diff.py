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
    gate: Annotated[
        bool, typer.Option("--gate", help="Also exit 1 if cases are no longer checked, or a failure is much worse.")
    ] = False,
) -> None:
    """Show what broke and what was fixed between two runs.

    Exit status: 0, nothing broke; 1, something did; 2, bad input, or the runs have too little in common to tell.
    """
    from opconform.reports.diff import diff_conclusion, diff_sections
    from opconform.reports.facts import gaps
    from opconform.reports.text import SIMULATED
    from opconform.results.diff import ChangeKind, compare_results
    from opconform.results.folder import ResultsFolder

    old, new = ResultsFolder(old_dir, warn), ResultsFolder(new_dir, warn)
    old_info, new_info = old.info(), new.info()
    found = compare_results(old.results(), new.results(), same_data=old_info.seed == new_info.seed)
    lacking = gaps(new_info, found.new_total) + ["Nothing was checked."] * (not found.new_checked)
    for path, notes in ((old_dir, gaps(old_info, found.old_total)), (new_dir, lacking)):
        for note in notes:
            warn(f"{path}: {note}")
    if not found.shared:
        warn("the two runs have no case in common")
    for heading, colour, lines in diff_sections(found, old_info, new_info, limit):
        say(heading, colour)
        print("".join(f"  {line}\n" for line in lines))
    regressed = bool(found.worse or found.lost)
    if not found.shared or new_info.failed_start:
        status = 2
    else:
        status = 1 if found.changes[ChangeKind.BROKE] or (gate and regressed) else 2 if lacking else 0
    say(diff_conclusion(found), "red" if status == 1 else "yellow" if status or regressed else "green")
    if status == 2:
        cause = "the new run lacks results that could have broken" if found.shared else "there was nothing to compare"
        say(f"No verdict: {cause}.", "yellow")
    elif regressed and not status:
        say("With --gate that would exit with 1.", "yellow")
    if old_info.simulated or new_info.simulated:
        say(SIMULATED, "yellow")
    raise typer.Exit(status)
