"""Runs a test file of any extension as a module, without letting it start its own test runner."""

from __future__ import annotations

import ast
import inspect
import re
import sys
import unittest
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import pytest

from opconform.compat import blanks

_STARTS_RUNNER = re.compile(rb"\b(run_tests|unittest\.main|pytest\.main)\(")
#: Its `run_tests` reads the command line and never reaches `unittest.main`.
_TORCH_TESTING = "torch.testing._internal.common_utils"


def load_module(path: Path, *, fill_blanks: bool = False) -> ModuleType:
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
    tree = ast.parse(source, str(path))
    if fill_blanks:
        tree, vars(module)[blanks.CONSTRUCTOR] = blanks.mark_constructors(tree), blanks.constructor
    with patch.object(unittest, "main") as runner, patch.object(pytest, "main", runner):
        try:
            exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
        except SystemExit as error:
            if not runner.called:
                raise RuntimeError(f"the file called exit({error.code!r}) as it loaded").with_traceback(
                    error.__traceback__
                ) from None
    return module


def is_helper(module: ModuleType, member: Any) -> bool:
    """Whether pytest would mistake this for a test, in a file that was written for unittest.

    That is a mixin of the file's test cases, or a function that needs arguments.
    """
    contents = vars(module).values()
    cases = [each for each in contents if isinstance(each, type) and issubclass(each, unittest.TestCase)]
    if isinstance(member, type):
        return member not in cases and any(member in case.__mro__ for case in cases)
    if not (cases and inspect.isfunction(member)) or any(each is pytest for each in contents):
        return False
    return module.__name__ == "__main__" and member.__code__.co_argcount > len(member.__defaults__ or ())
