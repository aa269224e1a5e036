"""Runs a user's script or module as Python would, for the commands that watch one. No torch."""

from __future__ import annotations

import builtins
import json
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from opconform.errors import INTERRUPTED, UsageError

_OUR_FOLDER = os.path.dirname(__file__)
_WATCHING_FOLDERS = [os.path.join(_OUR_FOLDER, name) for name in ("capturing", "intercept", "watching")]


class Program(NamedTuple):
    target: str
    arguments: list[str]
    #: Whether `target` is a module, as for `python -m`.
    is_module: bool

    def check_readable(self) -> None:
        if not self.is_module and not os.access(self.target, os.R_OK):
            advice = "; leave out the interpreter" if os.path.basename(self.target).startswith("python") else ""
            raise UsageError(f"cannot read the script {self.target}{advice}")

    def command(self, host: str, options: dict[str, Any]) -> list[str]:
        """For a fresh interpreter that calls `main` of the module `host`, which then asks for `from_command`."""
        # The working folder leaves the path first, so that nothing in it shadows torch or opconform.
        start = f"import sys; sys.path[:] = filter(None, sys.path); from {host} import main; main()"
        return [sys.executable, "-c", start, json.dumps(options), "-m" * self.is_module, self.target, *self.arguments]

    @classmethod
    def from_command(cls) -> tuple[Program, dict[str, Any]]:
        options, flag, target, *arguments = sys.argv[1:]
        return cls(target, arguments, bool(flag)), json.loads(options)

    def run(self) -> None:
        """Raises only `SystemExit`. Any other exception is printed as Python would print it."""
        try:
            _run(self.target, self.arguments, is_module=self.is_module)
        except SystemExit:
            raise
        except BaseException as error:
            error.__traceback__ = _programs_frames(error.__traceback__)
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1)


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
    """The traceback without our own frames."""
    if frames is None:
        return None
    first = frames = TracebackType(frames, frames.tb_frame, frames.tb_lasti, frames.tb_lineno)
    while following := frames.tb_next:
        file = following.tb_frame.f_code.co_filename
        if file == __file__ or os.path.dirname(file) in _WATCHING_FOLDERS:
            frames.tb_next = following.tb_next
        else:
            frames = following
    return first.tb_next
