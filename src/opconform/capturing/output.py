"""The case file that a capture writes. No torch."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from opconform.errors import UsageError
from opconform.language.files import HEADER
from opconform.reports.text import printable

MARK = "# Written by opconform capture."
_UNFINISHED = "The program has not ended, or was killed: counts are missing, and ranges are of first calls."


def comment(text: str) -> str:
    """Whatever a module's name holds, it stays on its line."""
    return f"# {printable(' '.join(text.split()))}"


class CaseFile:
    """Lines are appended as they appear, so that a crash leaves them; `finish` replaces the whole."""

    def __init__(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        self.label = os.fspath(path)
        self.path = Path(path).expanduser().resolve()  # the program may change its folder
        self.tensors = self.path.with_name(f"{self.path.name.removesuffix('.cases')}.tensors")
        self.begun = False
        try:
            self._check(force)
        except OSError as error:
            raise UsageError(f"cannot write {self.label}: {error.strerror}") from None

    def _check(self, force: bool) -> None:
        if self.path.exists() and not self.path.is_file():
            raise UsageError(f"cannot write {self.label}: it is not a regular file")
        if self.path.exists() and not force:
            with self.path.open("rb") as file:
                head = file.read(256)
            if head and MARK.encode() not in head:
                raise UsageError(
                    f"{self.label} exists, and capture did not write it; choose another name, or add --force"
                )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._unfinished().touch()
        self._unfinished().unlink()

    def _unfinished(self) -> Path:
        return self.path.with_name(f".opconform-{os.getpid()}.part")

    def append(self, line: str) -> None:
        if not self.begun:
            self.finish([comment(_UNFINISHED)])
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{line}\n")

    def finish(self, lines: Iterable[str]) -> None:
        try:
            self._unfinished().write_text("\n".join([HEADER, MARK, *lines, ""]), encoding="utf-8")
            self._unfinished().replace(self.path)
        except OSError as error:
            self._unfinished().unlink(missing_ok=True)
            raise UsageError(f"cannot write {self.label}: {error.strerror}") from None
        self.begun = True
