"""Keeps an earlier run's verdict from standing for a run that failed to start."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from opconform.errors import UsageError, describe_error

#: It stays only if the command is killed.
_NO_WORD = "it was stopped, or is still starting"


@contextmanager
def replacing_a_run(out: Path | None) -> Iterator[None]:
    """Surrounds a command that writes a run into `out`. That lifts the mark which this puts on an earlier one."""
    from opconform.reports.write import write_reports
    from opconform.results.folder import DEFAULT_FOLDER, ResultsFolder
    from opconform.results.summary import Summary
    from opconform.runs.config import default_out

    with suppress(UsageError):
        out = out or default_out()
    folder, withdrawn = ResultsFolder(out or DEFAULT_FOLDER), False
    with suppress(UsageError, OSError):  # the command itself will say what is wrong with the folder
        if folder.has_run():
            with folder.locked():
                folder.withdraw_verdict(_NO_WORD)
                withdrawn = True
    try:
        yield
    except BaseException as error:
        with suppress(UsageError):
            if withdrawn and folder.info().failed_start == _NO_WORD:
                with folder.locked():
                    folder.withdraw_verdict(describe_error(error).partition(": ")[2] or "it was interrupted")
                    write_reports(folder, folder.info(), Summary(folder.results()))
        raise


class RunCommand(TyperCommand):
    """A mistyped option is a failure to start too."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--out", type=Path, nargs="?")
        out = parser.parse_known_args(args)[0].out
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if getattr(error, "exit_code", 0) == 0:  # --help
                raise
            with replacing_a_run(out):
                raise
