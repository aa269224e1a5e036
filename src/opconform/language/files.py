"""Case files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from opconform.cases.model import Case
from opconform.errors import CaseError
from opconform.language.lines import expand
from opconform.language.source import LineError, logical_lines, read_lines

FORMAT_VERSION = 1
#: An optional first line. A file without it is of version 1.
HEADER = f"# opconform cases, format {FORMAT_VERSION}"
_HEADER = re.compile(r"\W*opconform cases, format (\d{1,9})")
NOT_COVERED, ALSO_IN = "Not covered:", "also in:"
_COUNTED = re.compile(r"(\w[\w:. ]*) \([\d,]+\)")
_MISSED = re.compile(r"# Not recorded, [\d,]+ calls? of (\w+)")
_PLACES = re.compile(r"\)  # [\d,]+ calls?: (.+?)(?: and [\d,]+ more)?(?:; |$)")
_LINE_OF_CODE = re.compile(r"torch|.*:\d+")


def read_cases(path: Path, label: str | None = None) -> Iterator[tuple[Case, str]]:
    """Each case of a file with its origin, `file:line`. `label` stands for the path in origins and errors."""
    label = _printable(label or str(path))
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


def read_uncovered(path: Path) -> list[str]:
    """What the comments at the top of a captured file say that its program ran, and its cases leave out."""
    names: list[str] = []
    is_listing = False
    for line in takewhile(lambda line: line.startswith("#"), read_lines(path, str(path))):
        is_listing = line.startswith(f"# {NOT_COVERED}") or (is_listing and bool(_COUNTED.search(line)))
        if missed := _MISSED.match(line):
            names.append(missed[1])
        elif is_listing:
            names += _COUNTED.findall(line.removeprefix(f"# {NOT_COVERED}"))
    return names


def read_modules(path: Path) -> dict[str, list[str]]:
    """By origin, the paths of the layers that a captured file names for each line, in the order in which they ran."""
    lines, modules = read_lines(path, str(path)), {}
    for number, (line, following) in enumerate(zip(lines, [*lines[1:], ""]), 1):
        if named := _PLACES.search(line):
            places = named[1].split(", ")
            if following.startswith(f"# {ALSO_IN} "):
                places += following.removeprefix(f"# {ALSO_IN} ").split(", ")
            # The comments start each path with the model's class.
            layers = [place.partition(".")[2] or place for place in places if not _LINE_OF_CODE.fullmatch(place)]
            modules[f"{_printable(str(path))}:{number}"] = layers
    return modules


def _printable(label: str) -> str:
    return label.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8
