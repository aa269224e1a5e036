"""Keeps the generated suites between runs, since making and ordering them takes longer than a short run."""

from __future__ import annotations

import hashlib
import os
import pickle
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

Made = TypeVar("Made")

PACKAGE = Path(__file__).parent.parent
#: Another installation's folder is removed once it has not been written for so long.
KEPT_SECONDS = 7 * 24 * 3600


@cache
def _folder() -> Path:
    """It is named after the package's files, so an edit or an upgrade starts a new one."""
    files = sorted(path for pattern in ("*.py", "*.cases") for path in PACKAGE.rglob(pattern))
    state = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]
    digest = hashlib.sha256(repr((sys.version, state)).encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opconform" / f"suites-{digest}"


def cached(name: str, make: Callable[[], Made]) -> Made:
    """A file that is damaged, or a folder that cannot be written, only costs time."""
    with suppress(OSError, RuntimeError, zlib.error):
        return pickle.loads(zlib.decompress((_folder() / name).read_bytes()))
    made = make()
    with suppress(OSError, RuntimeError):  # the second comes where there is no home folder
        _store(_folder(), name, zlib.compress(pickle.dumps(made), 1))
    return made


def _store(folder: Path, name: str, content: bytes) -> None:
    if not folder.exists():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for other in folder.parent.glob("suites-*"):
            if other.stat().st_mtime < time.time() - KEPT_SECONDS:
                shutil.rmtree(other, ignore_errors=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(content)
    os.replace(file.name, folder / name)
