"""From bytes to logical lines: encodings, comments, continuation, and what word processors do to text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from opconform.errors import CaseError, UsageError

MAX_LINE_LENGTH = 20_000
MAX_NESTING = 20

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_LOOKALIKES = str.maketrans(
    {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\u2212": "-", "\u2013": "-", "\uff03": "#"}
    | dict.fromkeys("\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\x1a", "")
)
STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")  # copied from a terminal's log
_PIECES = re.compile(rf"({STRING})|(#.*)|([^'\"#]+|['\"])")
_BRACKETS = re.compile(rf"{STRING}|([(\[{{}}\])])")


class LineError(CaseError):
    """An error whose line number is known, but not yet its file."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


def read_lines(path: Path, label: object) -> list[str]:
    """The lines of a text file, however an editor saved it. `label` stands for it in errors."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {label}: {error.strerror}") from None
    # These files are code, so how much they look like prose says nothing of their encoding.
    text = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=1, language_threshold=1, preemptive_behaviour=False
    ).best()
    if text is None:
        raise UsageError(f"cannot read {label}: it is not text in UTF-8, UTF-16, UTF-32, GBK or Windows-1252")
    return re.split(r"\r\n|\r|\n", str(text))


def _code(line: str) -> str:
    """The line without its comment, in ASCII wherever a character has an ASCII twin."""
    if line.isascii() and line.isprintable() and "#" not in line:
        return line.strip()
    pieces = _PIECES.findall(_COLOUR.sub("", line).translate(_LOOKALIKES))
    return "".join(string or unicodedata.normalize("NFKC", other) for string, _, other in pieces).strip()


def logical_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each case line with the number that it starts on. A line goes on while a bracket is open."""
    start, text, depth = 0, "", 0
    for number, line in enumerate(lines, 1):
        if not text:
            start = number
        if len(line) + len(text) > MAX_LINE_LENGTH and not line.lstrip().startswith("#"):
            advice = "is a bracket left open?" if text else "use a grid"
            raise LineError(start, f"the line is too long: the limit is {MAX_LINE_LENGTH} characters; {advice}")
        code = _code(line)
        for bracket in filter(None, _BRACKETS.findall(code)):
            depth += 1 if bracket in "([{" else -1
            if depth < 0:
                raise LineError(number, f"{bracket!r} closes nothing; remove it")
            if depth > MAX_NESTING:
                raise LineError(start, f"brackets are nested too deeply: the limit is {MAX_NESTING}")
        text = f"{text} {code}" if text else code
        if text and depth == 0:
            yield start, text
            text = ""
    if text:
        raise LineError(start, "a bracket on this line is never closed; add the missing ) or ]")
