"""The list of commands."""

from __future__ import annotations

from typing import Annotated

import typer

from opconform.cli import backends, capture, diff, expect, fuzz, listing, report, run, selftest, test, watch
from opconform.cli.starting import RunCommand
from opconform.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"opconform {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def opconform(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Check a device's PyTorch operators against the CPU.

    Exit status: 0, the backend conforms; 1, it does not; 2, bad input, or the backend is unavailable.
    """


app.command("run", cls=RunCommand)(run.run)
app.command("watch", context_settings={"allow_interspersed_args": False})(watch.watch)
app.command("list")(listing.list_cases)
app.command("backends")(backends.backends)
app.command("test")(test.test)
app.command("selftest")(selftest.selftest)
app.command("fuzz", cls=RunCommand)(fuzz.fuzz)
app.command("capture", context_settings={"allow_interspersed_args": False})(capture.capture)
app.command("report")(report.report)
app.command("diff")(diff.diff)
app.command("expect")(expect.expect)
