"""Runs a script or a module as Python would, inside a capture. This is the main function of a fresh interpreter."""

from __future__ import annotations

import atexit
import builtins
import json
import os
import pkgutil
import runpy
import signal
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import NoReturn

from opconform.errors import UsageError

# The working folder leaves the path first, so that nothing in it shadows torch or opconform.
_START = "import sys; sys.path[:] = filter(None, sys.path); from opconform.capturing.program import main; main()"
INTERRUPTED = 130
_OUR_FOLDERS = [str(Path(__file__).parent.with_name(name)) for name in ("capturing", "intercept")]


def become(
    program: list[str], *, is_module: bool, path: str, save_tensors: int, force: bool, operators: Sequence[Path] = ()
) -> NoReturn:
    """Replaces this process, so that the program inherits none of the command line's state."""
    options = json.dumps({"path": path, "save_tensors": save_tensors, "force": force, "files": [*map(str, operators)]})
    os.execv(sys.executable, [sys.executable, "-c", _START, options, "-m" if is_module else "", *program])


def main() -> None:
    options, kind, target, *arguments = sys.argv[1:]
    from opconform.capturing.context import capture
    from opconform.custom.files import import_operators

    settings, search_path = json.loads(options), sys.path.copy()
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
        _run(target, arguments, is_module=bool(kind))
        failed = False
    except SystemExit as stop:
        failed = bool(stop.code)
        raise
    except BaseException as error:
        error.__traceback__ = _programs_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1)


def _refuse(error: UsageError) -> NoReturn:
    sys.stdout.flush()
    print(f"error: {error}", file=sys.__stderr__, flush=True)
    os._exit(2)  # an exit handler has no other way to set the status


def _run(target: str, arguments: list[str], *, is_module: bool) -> None:
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins)
    sys.argv[:] = ["-m" if is_module else target, *arguments]
    full = os.path.abspath(target)
    is_package = not is_module and pkgutil.get_importer(full) is not None  # a folder or a zip file
    if is_package or not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, _first_on_path(full, is_module=is_module, is_package=is_package))
    if is_module or is_package:
        # What the interpreter itself calls. runpy's public functions take __main__ away again when they return.
        runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]
        return
    loader = SourceFileLoader("__main__", full)
    vars(module).update(__file__=full, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(full), full, "exec", dont_inherit=True), vars(module))


def _first_on_path(target: str, *, is_module: bool, is_package: bool) -> str:
    """The folder that Python would put at the front of `sys.path`."""
    if is_module:
        return os.getcwd()
    return target if is_package else os.path.dirname(os.path.realpath(target))


def _programs_frames(frames: TracebackType | None) -> TracebackType | None:
    """The traceback without capture's own frames."""
    if frames is None:
        return None
    first = frames = TracebackType(frames, frames.tb_frame, frames.tb_lasti, frames.tb_lineno)
    while following := frames.tb_next:
        if os.path.dirname(following.tb_frame.f_code.co_filename) in _OUR_FOLDERS:
            frames.tb_next = following.tb_next
        else:
            frames = following
    return first.tb_next
