"""An expectations file: reading it, and applying it to results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from opconform.errors import CaseError, UsageError
from opconform.expectations.index import PatternIndex
from opconform.expectations.patterns import CASES, WORSE, Pattern
from opconform.expectations.record import Record
from opconform.expectations.table import rows_of
from opconform.expectations.text import FORMAT_VERSION, FileText
from opconform.language import parse_case
from opconform.language.toml import parse_toml, read_toml
from opconform.results.gate import Tally
from opconform.results.model import FAILURES, Result
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary


class Expectations:
    def __init__(
        self, path: Path, warn: Callable[[str], None] = lambda message: None, *, text: FileText | None = None
    ) -> None:
        """`text` stands for what the file holds."""
        self.path = path
        document = read_toml(path) if text is None else parse_toml(text.lines, path)
        stated, entries, checked = (
            document.pop("version", None),
            document.pop("expect", []),
            document.pop("checked", {}),
        )
        if stated is not None and (type(stated) is not int or stated > FORMAT_VERSION):
            raise UsageError(f"{path} has format version {stated!r}; this opconform reads version = {FORMAT_VERSION}")
        if document or not isinstance(entries, list):
            found = f"unknown key {next(iter(document))!r}" if document else "[expect] needs double brackets"
            raise UsageError(f"{path}: {found}; the file holds `version`, [[expect]] entries and [checked]")
        try:
            self.record = Record.from_toml(checked)
        except UsageError as error:
            raise UsageError(f"{path}: [checked]: {error}") from None
        origins = [f"{path}:{number + 1}" for number in (text or FileText.read(path)).entry_starts()]
        if len(origins) != len(entries):
            origins = [f"{path}, entry {number + 1}" for number in range(len(entries))]
        self.patterns: list[Pattern] = []
        for origin, entry in zip(origins, entries):
            try:
                self.patterns.append(pattern := Pattern.from_toml(entry))
            except UsageError as error:
                raise UsageError(f"{origin}: {error}") from None
            if pattern.is_blanket:
                statuses = " or ".join(sorted(pattern.statuses))
                problem = f"{origin}: this entry would match every failure of status {statuses}, in any operator"
                # Format 1 took such an entry, and still does unless it leaves a gate that nothing can turn red.
                if pattern.ops is None and (stated != 1 or pattern.statuses == FAILURES):
                    raise UsageError(f'{problem}; narrow it with op, case or where, or write op = "*" if you mean that')
                warn(problem)
        self.labels = [f"{origin} ({pattern.reason})" for origin, pattern in zip(origins, self.patterns)]
        self._index, self._unused = PatternIndex(self.patterns), dict(enumerate(self.patterns))
        self._unreached = (1 << len(self.patterns)) - 1
        #: By an entry's position and the key that limits the count.
        self.found: Counter[tuple[int, str]] = Counter()

    def mark(self, result: Result) -> int | None:
        """Set `result.known` if an entry covers its failure, and return that entry's position."""
        result.known = None
        candidates = self._index.may_select(result.case, result.op) & (-1 if result.status.fails else self._unreached)
        if not (candidates and result.status.checked):
            return None
        try:
            case = parse_case(result.case)
        except CaseError:  # of an operator that is not registered now
            return None
        self._unreached &= ~self._index.selecting(case, case.calls, candidates & self._unreached)
        if not result.status.fails:
            return None
        # In a sequence, the call that failed is the one that must match. A crash may have come from any.
        selecting = rows_of(self._index.selecting(case, result.suspects(case), candidates))
        matching = [number for number in selecting if self.patterns[number].admits(result)]
        for number in matching:
            self._unused.pop(number, None)
        if not matching:
            return None
        number = min(matching, key=lambda each: self.patterns[each].is_worse(result))
        result.known = self.patterns[number].reason
        self.found[number, CASES] += 1
        self.found[number, WORSE] += self.patterns[number].is_worse(result)
        return number

    def marked(self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            self.mark(result)
            yield result

    def tallies(self, seed: int) -> list[Tally]:
        """Of the results that were marked so far, for each count that an entry states."""
        same_data = seed in self.record.seeds or not self.record.seeds
        return [
            Tally(
                number,
                label,
                key,
                sorted(each.ops or ()),
                count,
                self.found[number, key],
                same_data and not each.varies,
            )
            for number, (label, each) in enumerate(zip(self.labels, self.patterns))
            for key, count in each.counts.items()
        ]

    def conclude(self, info: RunInfo, summary: Summary) -> None:
        """Once every result of a run is marked, add to its `info` what only the whole run shows."""
        unused = self.stale({op for op, each in summary.coverage.items() if each.checked})
        info.unreached_expectations = self.unreached()
        if not info.left_out:  # otherwise an entry's failures may be among the cases that did not run
            info.stale_expectations = [each for each in unused if each not in info.unreached_expectations]
        info.expected_support, info.tallies = self.record.support.to_json(), self.tallies(info.seed)
        info.find_regressions(summary.support)

    def stale(self, ops: set[str]) -> list[str]:
        """The entries that matched no failure, of those about the operators that were checked."""
        return [self.labels[number] for number, each in self._unused.items() if each.ops is None or each.ops & ops]

    def unreached(self) -> list[str]:
        """The entries that no checked case was about. The run says nothing of whether they still hold."""
        return [self.labels[number] for number in rows_of(self._unreached)]


def save(path: Path, text: FileText) -> None:
    """The file is replaced only by one that can be read."""
    Expectations(path, text=FileText(str(text).split("\n")))
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(str(text), encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


def append_entries(path: Path, entries: Iterable[dict[str, Any]]) -> None:
    text = FileText.read(path)
    text.append(entries)
    save(path, text)
