"""`opconform capture`."""

from __future__ import annotations

import os
from typing import Annotated

import typer

from opconform.cli import options
from opconform.errors import UsageError

DEFAULT_OUTPUT = "captured.cases"


def capture(
    program: options.Program,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The case file.")] = DEFAULT_OUTPUT,
    module: Annotated[bool, typer.Option("-m", "--module", help="SCRIPT is a module, as for python -m.")] = False,
    save_tensors: Annotated[
        bool, typer.Option("--save-tensors", help="Keep the real tensors, as .npy files in a folder beside FILE.")
    ] = False,
    save_calls: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Keep those of the first N calls of each line, not one.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE even if capture did not write it.")] = False,
    operators: options.Operators = None,
) -> None:
    """Run a Python program, and write the cases that it needs. The exit status is the program's."""
    from opconform.capturing.output import CaseFile
    from opconform.capturing.program import become
    from opconform.program import Program

    script, *arguments = program
    captured = Program(script, arguments, module)
    captured.check_readable()
    if not module and os.path.exists(output) and os.path.samefile(output, script):
        raise UsageError(f"{output} is the script itself; choose another name for the cases")
    CaseFile(output, force=force)  # refuses now, and not after the program's work
    saved = save_calls or int(save_tensors)
    become(captured, path=output, save_tensors=saved, force=force, operators=operators or ())
