"""A kernels file and the modules beside it that it imports. Found by reading, never by running. No torch."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path

from opconform.errors import BackendUnavailable


def local_sources(path: Path) -> dict[str, bytes]:
    """Their contents, by their paths from the file's folder."""
    full = path.resolve()
    sources: dict[str, bytes] = {}
    todo = [full]
    while todo:
        file = todo.pop()
        name = file.relative_to(full.parent).as_posix()
        if name in sources:
            continue
        try:
            sources[name] = file.read_bytes()
        except OSError as error:
            raise BackendUnavailable(f"cannot read {path if file == full else file}: {error.strerror}") from None
        for module in imported_modules(sources[name]):
            todo += [each for each in (full.parent / f"{module}.py",) if each.is_file()]
            if module != "opconform" and (full.parent / module).is_dir():
                todo += sorted((full.parent / module).rglob("*.py"))
    return sources


def imported_modules(source: bytes) -> Iterator[str]:
    """Top-level names only."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the worker that imports it will say so
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def registers_operators(path: Path) -> bool:
    """Decided by reading, since any other kernels file must only ever run in a worker."""
    return path.is_file() and any(
        b"register_operator" in source and "opconform" in imported_modules(source)
        for source in local_sources(path).values()
    )


def fingerprint(path: Path) -> str:
    return hashlib.sha256(repr(sorted(local_sources(path).items())).encode()).hexdigest()[:16]
