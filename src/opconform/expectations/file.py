"""An expectations file: reading it, applying it to results, and adding to it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from opconform.errors import CaseError, UsageError
from opconform.expectations.patterns import KEYS, Pattern
from opconform.language import parse_case
from opconform.language.source import decode
from opconform.language.toml import read_toml
from opconform.results.model import Result

FORMAT_VERSION = 1
_ENTRY = re.compile(r"\s*\[\[\s*expect\s*\]\]")


class Expectations:
    def __init__(self, path: Path) -> None:
        document = read_toml(path)
        version, entries = document.pop("version", FORMAT_VERSION), document.pop("expect", [])
        if type(version) is not int or version > FORMAT_VERSION:
            raise UsageError(f"{path} has format version {version!r}; this opconform reads version = {FORMAT_VERSION}")
        if document or not isinstance(entries, list):
            found = f"unknown key {next(iter(document))!r}" if document else "[expect] needs double brackets"
            raise UsageError(f"{path}: {found}; the file holds `version` and [[expect]] entries")
        starts = [number for number, line in enumerate(decode(path.read_bytes()), 1) if _ENTRY.match(line)]
        origins = [f"{path}:{number}" for number in starts]
        if len(origins) != len(entries):
            origins = [f"{path}, entry {number + 1}" for number in range(len(entries))]
        self._patterns: dict[str, Pattern] = {}
        for origin, entry in zip(origins, entries):
            try:
                self._patterns[origin] = Pattern.from_toml(entry)
            except UsageError as error:
                raise UsageError(f"{origin}: {error}") from None
        self._unused, self._unreached = dict(self._patterns), dict(self._patterns)

    def mark(self, result: Result) -> None:
        """Set `result.known` if an entry covers its failure."""
        result.known = None
        untried = {origin: each for origin, each in self._unreached.items() if _may_select(each, result)}
        if not (result.status.fails or (untried and result.status.checked)):
            return
        try:
            case = parse_case(result.case)
        except CaseError:  # of an operator that is not registered now
            return
        for origin, pattern in untried.items():
            if pattern.selects(case, case.calls):
                del self._unreached[origin]
        for origin, pattern in self._patterns.items() if result.status.fails else ():
            if (result.known is None or origin in self._unused) and pattern.matches(result, case):
                result.known = result.known or pattern.reason
                self._unused.pop(origin, None)

    def marked(self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            self.mark(result)
            yield result

    def stale(self, ops: set[str]) -> list[str]:
        """The entries that matched no failure, of those about the operators that were checked."""
        return _labels({origin: each for origin, each in self._unused.items() if each.ops is None or each.ops & ops})

    def unreached(self) -> list[str]:
        """The entries that no checked case was about. The run says nothing of whether they still hold."""
        return _labels(self._unreached)


def _may_select(pattern: Pattern, result: Result) -> bool:
    """Decided from the line's text, since parsing every passed case would slow the run."""
    if pattern.cases is not None:
        return result.case in pattern.cases
    return pattern.ops is None or result.op in pattern.ops or ";" in result.case


def _labels(patterns: dict[str, Pattern]) -> list[str]:
    return [f"{origin} ({pattern.reason})" for origin, pattern in patterns.items()]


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


def append_entries(path: Path, entries: Iterable[dict[str, Any]]) -> None:
    """What the file holds already stays, comments too."""
    before = "\n".join(decode(path.read_bytes())).lstrip("\ufeff").rstrip() if path.exists() else ""
    blocks = [
        "\n".join(["[[expect]]", *(f"{key} = {_toml(entry[key])}" for key in KEYS if key in entry)])
        for entry in entries
    ]
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text("\n\n".join([before or f"version = {FORMAT_VERSION}", *blocks]) + "\n", encoding="utf-8")
        Expectations(partial)
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
