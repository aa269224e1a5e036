"""Runs a program inside a capture. This is the main function of a fresh interpreter."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from opconform.errors import UsageError
from opconform.program import Program


def become(program: Program, *, path: str, save_tensors: int, force: bool, operators: Sequence[Path] = ()) -> NoReturn:
    """Replaces this process, so that the program inherits none of the command line's state."""
    options = {"path": path, "save_tensors": save_tensors, "force": force, "files": [*map(str, operators)]}
    os.execv(sys.executable, program.command(__name__, options))


def main() -> None:
    from opconform.capturing.context import capture
    from opconform.custom.files import import_operators

    (program, settings), search_path = Program.from_command(), sys.path.copy()
    try:
        import_operators(map(Path, settings.pop("files")), "cpu")
    except UsageError as error:
        _refuse(error)
    sys.path[:] = search_path
    session, process, failed = capture(**settings), os.getpid(), True

    def finish() -> None:
        if os.getpid() != process:
            return
        try:
            session.__exit__(BaseException if failed else None)
            print(session.summary(), file=sys.__stderr__, flush=True)
        except UsageError as error:
            _refuse(error)

    def terminated(number: int, _: object) -> None:
        if signal.getsignal(number) is not terminated:
            return  # called by the program's own handler, which takes this one for a library's
        try:
            if os.getpid() == process:
                session.write(failed=True)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    atexit.register(finish)  # so it comes after the program's threads and its own exit handlers
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, terminated)
    session.__enter__()
    try:
        program.run()
        failed = False
    except SystemExit as stop:
        failed = bool(stop.code)
        raise


def _refuse(error: UsageError) -> NoReturn:
    sys.stdout.flush()
    print(f"error: {error}", file=sys.__stderr__, flush=True)
    os._exit(2)  # an exit handler has no other way to set the status
