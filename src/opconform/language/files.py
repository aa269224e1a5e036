"""Case files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from opconform.cases.model import Case
from opconform.errors import CaseError
from opconform.language.lines import expand
from opconform.language.source import LineError, logical_lines, read_lines

FORMAT_VERSION = 1
#: An optional first line. A file without it is of version 1.
HEADER = f"# opconform cases, format {FORMAT_VERSION}"
_HEADER = re.compile(r"\W*opconform cases, format (\d{1,9})")


def read_cases(path: Path, label: str | None = None) -> Iterator[tuple[Case, str]]:
    """Each case of a file with its origin, `file:line`. `label` stands for the path in origins and errors."""
    label = (label or str(path)).encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
    lines = read_lines(path, label)
    header = _HEADER.match(lines[0]) if lines else None
    if header and int(header[1]) > FORMAT_VERSION:
        raise CaseError(f"{label}:1: format {header[1]} is newer than this opconform reads; upgrade opconform")
    number = 0
    try:
        for number, line in logical_lines(lines):
            for case in expand(line, path.parent):
                yield case, f"{label}:{number}"
    except CaseError as error:
        raise CaseError(f"{label}:{error.number if isinstance(error, LineError) else number}: {error}") from None
