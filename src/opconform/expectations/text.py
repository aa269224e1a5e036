"""An expectations file as lines, so that it can be changed and keep its owner's comments and spelling."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opconform.expectations.patterns import KEYS
from opconform.expectations.record import Record
from opconform.language.source import read_lines

FORMAT_VERSION = 2
_ENTRY = re.compile(r"\s*\[\[\s*expect\s*\]\]")
_RECORD = re.compile(r"\s*\[\s*checked\s*[\].]")
_VERSION = re.compile(r"\s*version\s*=\s*\d+")
_WIDTH = 120


class FileText:
    def __init__(self, lines: list[str]) -> None:
        self.lines = lines

    @classmethod
    def read(cls, path: Path) -> FileText:
        if not path.exists():
            return cls([f"version = {FORMAT_VERSION}"])
        return cls("\n".join(read_lines(path, path)).lstrip("\ufeff").rstrip("\x1a \n").split("\n"))

    def __str__(self) -> str:
        """In the current format, which gives an entry of format 1 the same meaning."""
        lines, version = list(self.lines), f"version = {FORMAT_VERSION}"
        head = min(self._starts(_ENTRY) + self._starts(_RECORD), default=len(lines))
        if stated := [number for number in self._starts(_VERSION) if number < head]:
            lines[stated[0]] = _VERSION.sub(version, lines[stated[0]])
        else:
            lines[:0] = [version, *[""] * any(lines[:1])]
        return "\n".join(lines).rstrip() + "\n"

    def _starts(self, heading: re.Pattern[str]) -> list[int]:
        return [number for number, line in enumerate(self.lines) if heading.match(line)]

    def entry_starts(self) -> list[int]:
        return self._starts(_ENTRY)

    def append(self, entries: Iterable[dict[str, Any]]) -> None:
        for entry in entries:
            self.lines += ["", "[[expect]]", *(line for key in KEYS if key in entry for line in _pair(key, entry[key]))]

    def set(self, number: int, key: str, value: Any) -> None:
        """For a key that the entry lacks, or whose value takes one line."""
        start, end = [*self.entry_starts(), len(self.lines)][number : number + 2]

        def find(name: str) -> int | None:
            return next((at for at in range(start, end) if re.match(rf"\s*{name}\s*=", self.lines[at])), None)

        if (at := find(key)) is not None:
            self.lines[at] = re.sub(r"=\s*[^\s#]+", f"= {_toml(value)}", self.lines[at], count=1)
        else:
            at = find("reason") or start + 1
            self.lines[at:at] = _pair(key, value)

    def set_record(self, record: Record) -> None:
        """It goes last, after the entries that a person reads."""
        while starts := self._starts(_RECORD):
            end = next((at for at in self.entry_starts() if at > starts[0]), len(self.lines))
            while self.lines[end - 1].lstrip().startswith("#"):  # those are about the next entry
                end -= 1
            del self.lines[starts[0] : end]
        self.lines = [*"\n".join(self.lines).rstrip().split("\n"), "", *record.lines()]


def _pair(key: str, value: Any) -> list[str]:
    line = f"{key} = {_toml(value)}"
    if len(line) <= _WIDTH or not isinstance(value, list):
        return [line]
    return [f"{key} = [", *(f"    {_toml(each)}," for each in value), "]"]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (
            f"{key if re.fullmatch(r'[A-Za-z0-9_]+', key) else _toml(key)} = {_toml(each)}"
            for key, each in value.items()
        )
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, float):
        return repr(value)
    text = json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return text.encode(errors="replace").decode()
