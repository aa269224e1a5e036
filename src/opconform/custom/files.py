"""The files that register operators. Torch is imported only if there is one."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from opconform.backends.names import kernels_path
from opconform.backends.sources import registers_operators
from opconform.declaration.registry import OPERATORS

#: For each operator of a user's: the file that a worker must import to know it too, if that is known.
REGISTERED_IN: dict[str, Path | None] = {}


def import_operators(files: Iterable[Path], backend: str) -> None:
    """Imports `files`, and the backend if it is a kernels file that registers operators."""
    from_backend = [path for path in filter(None, [kernels_path(backend)]) if registers_operators(path)]
    for path in (*files, *from_backend):
        from opconform.backends.functions import import_file

        before = dict(OPERATORS)
        import_file(path)
        REGISTERED_IN.update({name: path.resolve() for name, op in OPERATORS.items() if before.get(name) is not op})
