"""Finds test files by their contents, whatever their extension. No torch."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from opconform.errors import UsageError

_DEFINES_TESTS = re.compile(rb"^\s*(def test|class Test|class \w+\(.*TestCase)", re.MULTILINE)
_IMPORTS_TORCH_NPU = re.compile(rb"^(import|from) torch_npu", re.MULTILINE)
_NEVER_SOURCE = (".md", ".rst", ".html", ".log", ".xml", ".patch", ".diff", ".orig", ".bak", ".pyi")
_LARGEST_SOURCE = 2**23


def find_files(targets: Iterable[Path]) -> list[Path]:
    """Each file once, in the order given."""
    found: dict[Path, Path] = {}
    for target in targets:
        if not target.is_dir():
            source = _read(target)
            if not (_DEFINES_TESTS.search(source) or _is_python(source)):
                raise UsageError(f"no tests found in {target}: it is not Python source")
        for file in _walk(target) if target.is_dir() else [target]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _walk(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and not Path(root, name, "pyvenv.cfg").exists()
        )
        yield from filter(_holds_tests, (Path(root, name) for name in sorted(names) if not name.startswith(".")))


def _holds_tests(file: Path) -> bool:
    if file.name == "conftest.py" or file.suffix in _NEVER_SOURCE or not file.is_file():
        return False
    if file.match("test_*.py") or file.match("*_test.py"):
        return True
    if file.stat().st_size > _LARGEST_SOURCE or not _DEFINES_TESTS.search(source := _read(file)):
        return False
    # A test file with a syntax error must fail, not vanish.
    return b"\0" not in source and (
        file.suffix == ".py" or bool(_IMPORTS_TORCH_NPU.search(source)) or _is_python(source)
    )


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None


def _is_python(source: bytes) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(source)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return False
    return True
