"""The `opconform` command."""

from __future__ import annotations

import os
import signal
import sys

from opconform.errors import UsageError

INTERRUPTED = 130


def main() -> None:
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
    except BrokenPipeError:  # as in `opconform list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    finally:
        if child := sys.modules.get("opconform.engine.child"):
            child.shut_down()
