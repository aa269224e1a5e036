"""Brings an expectations file up to date with a run."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opconform.errors import UsageError
from opconform.expectations.file import Expectations, save
from opconform.expectations.patterns import CASES, MESSAGE
from opconform.expectations.propose import exact_entries, propose
from opconform.expectations.severity import limits_of
from opconform.expectations.text import FileText
from opconform.results.findings import Finding
from opconform.results.gate import Support, regressions
from opconform.results.model import Result, Status


@dataclass
class Update:
    changed: bool = False
    added: int = 0
    measured: int = 0
    #: What turned the gate red before, and no longer does.
    accepted: list[str] = field(default_factory=list)


def update_file(
    path: Path, results: Sequence[Result], findings: Sequence[Finding], seed: int, *, exact: bool, measure: bool
) -> Update:
    """`exact` lists cases in place of patterns. `measure` sets the limits of the file's own entries anew."""
    failures, support, text = [each for each in results if each.status.fails], Support(results), FileText.read(path)

    def applied(text: FileText) -> tuple[Expectations, dict[int | None, list[Result]]]:
        """With the failures that each entry covers. Those under None are not covered."""
        expectations, members = Expectations(path, text=text), defaultdict(list)
        for failure in failures:
            members[expectations.mark(failure)].append(failure)
        return expectations, members

    before, members = applied(text)
    if len(text.entry_starts()) != len(before.patterns):
        raise UsageError(f"cannot edit {path}: each of its entries must start with a line [[expect]]")
    update = Update(accepted=regressions(before.record.support, support, before.tallies(seed)))
    for number, pattern in enumerate(before.patterns):
        if measure and members[number]:
            update.measured += 1
            for key, value in {**limits_of(members[number]), CASES: 0}.items():
                if key != MESSAGE or pattern.messages is None:
                    text.set(number, key, value)
    if not exact and (uncovered := applied(text)[1][None]):
        passes = (each for each in results if each.status is Status.PASS)
        entries, trial = [{**each, CASES: 0} for each in propose(uncovered, passes, findings)], copy.deepcopy(text)
        trial.append(entries)
        members = applied(trial)[1]  # an earlier entry may take all the failures of a later one
        text.append(entry for number, entry in enumerate(entries, len(before.patterns)) if members[number])
    text.append(exact_entries(applied(text)[1][None]))
    after, _ = applied(text)
    for tally in after.tallies(seed):
        if tally.found > tally.recorded:
            text.set(tally.number, tally.key, tally.found)
    update.added = len(after.patterns) - len(before.patterns)
    text.set_record(before.record.with_run(seed, support))
    update.changed = not path.exists() or str(text) != str(FileText.read(path))
    if update.changed:
        save(path, text)
    return update
