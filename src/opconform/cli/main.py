"""The `opconform` command."""

from __future__ import annotations

import os
import signal
import sys

from opconform.errors import INTERRUPTED, UsageError


def main() -> None:
    try:
        try:
            _run()
        finally:
            print(end="", flush=True)
    except (SystemExit, BrokenPipeError) as stop:
        # As in `opconform list | head`. Rich and Typer would exit with 1, which is a verdict.
        if not any(isinstance(each, BrokenPipeError) for each in (stop, stop.__context__)):
            raise
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        sys.exit(128 + signal.SIGPIPE)


def _run() -> None:
    # Imported here, because each worker process imports the script that started the run.
    from opconform.cli.app import app
    from opconform.reports.text import printable

    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    for each in (signal.SIGINT, signal.SIGTERM):  # a job in the background starts with SIGINT ignored
        signal.signal(each, signal.default_int_handler)
    try:
        app(prog_name="opconform")
    except UsageError as error:
        print(f"error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        if fork_server := sys.modules.get("opconform.engine.fork_server"):
            fork_server.shut_down()
