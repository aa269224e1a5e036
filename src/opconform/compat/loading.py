"""Runs a test file of any extension as a module, without letting it start its own test runner."""

from __future__ import annotations

import re
import sys
import unittest
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest

_STARTS_RUNNER = re.compile(rb"\b(run_tests|unittest\.main|pytest\.main)\(")
#: Its `run_tests` reads the command line and never reaches `unittest.main`.
_TORCH_TESTING = "torch.testing._internal.common_utils"


def load_module(path: Path) -> ModuleType:
    source = path.read_bytes()
    # What stands beside `run_tests()` under the guard, such as a seed or a switch, belongs to the tests.
    name = "__main__" if _STARTS_RUNNER.search(source) else "opconform_test_" + re.sub(r"\W", "_", path.stem)
    module = sys.modules[name] = ModuleType(name)
    packages: list[str] = []
    for folder in path.parents:
        if not ((folder / "__init__.py").is_file() and folder.name.isidentifier()):
            break
        packages.insert(0, folder.name)
    vars(module).update(__file__=str(path), __package__=".".join(packages) or None)
    sys.path[:0] = [str(path.parent), str(path.parents[len(packages)])]
    sys.argv = [str(path)]
    if _TORCH_TESTING.encode() in source:
        with suppress(ImportError):  # the file's own import will say so
            vars(import_module(_TORCH_TESTING))["run_tests"] = lambda *_: unittest.main()
    with patch.object(unittest, "main") as runner, patch.object(pytest, "main", runner):
        try:
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
        except SystemExit as error:
            if not runner.called:
                raise RuntimeError(f"the file called exit({error.code!r}) as it loaded").with_traceback(
                    error.__traceback__
                ) from None
    return module
