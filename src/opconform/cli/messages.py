"""Lines for the user, without the cost of importing Rich."""

from __future__ import annotations

import os
import sys

import typer


def say(line: str, colour: str | None = None) -> None:
    """A heading or a verdict."""
    typer.echo(line if os.environ.get("NO_COLOR") else typer.style(line, fg=colour, bold=True))


def warn(message: str) -> None:
    from opconform.reports.text import printable

    print(f"warning: {printable(message)}", file=sys.stderr)
