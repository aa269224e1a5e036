"""The main function of the interpreter that runs a watched program. It leaves the import of torch to that program."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from opconform.program import Program


def main() -> None:
    program, options = Program.from_command()
    os.set_inheritable(options["descriptor"], False)
    process = os.getpid()

    def start() -> None:
        from opconform.watching.inside import watch_this_process

        if os.getpid() == process:
            watch_this_process(options)

    if options["files"]:
        from opconform.custom.files import import_operators

        search_path = sys.path.copy()
        import_operators(map(Path, options["files"]), "cpu")
        sys.path[:] = search_path
    if "torch" in sys.modules:
        start()
    else:  # a program may first set variables that torch reads on import, such as OMP_NUM_THREADS
        sys.meta_path.insert(0, _AfterImport("torch", start))
    program.run()


class _AfterImport:
    """A finder that calls `action` once the module `name` has been imported."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                sys.meta_path.remove(self)
                self._action()

            loader.exec_module = execute_and_act
        return spec
