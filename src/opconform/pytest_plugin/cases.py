"""`.cases` files as pytest tests. The plugin imports this module when it meets the first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import pytest

from opconform.cases.model import Case, short_hash
from opconform.declaration.registry import get_operator
from opconform.errors import UsageError
from opconform.language import read_cases
from opconform.pytest_plugin.target import Target, session_target
from opconform.reports.text import describe_failure, printable
from opconform.results.model import Result, Status


class CasesFile(pytest.File):
    def __init__(self, *, options: dict[str, Any], **node: Any) -> None:
        super().__init__(**node)
        self._options = options

    def collect(self) -> Iterator[CaseItem]:
        lines: dict[Case, int] = {}
        try:
            target = session_target(self.config, self._options)  # before the lines, which may name a user's operator
            for case, origin in read_cases(self.path, self.nodeid or self.path.name):
                lines.setdefault(case, int(origin.rpartition(":")[2]))
        except UsageError as error:
            raise self.CollectError(printable(error)) from None
        for case, line in lines.items():
            yield CaseItem.from_parent(self, name=_test_name(case), case=case, line=line, target=target)


def _test_name(case: Case) -> str:
    """`-k` cannot take a case line, so the name is made of words."""
    words = [case.last.op, case.last.dtype]
    if case.last.grad:
        words.append("grad")
    return "-".join([*words, short_hash(case.id)])


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, line: int, target: Target, **node: Any) -> None:
        super().__init__(**node)
        self.case, self.line, self._target = case, line, target
        #: What the plugin's hooks put into the test's report.
        self.opconform_result: Result | None = None
        self.opconform_simulated = False
        self.add_marker("opconform")
        self.user_properties.append(("case", printable(case.id)))
        for call in case.calls:
            layouts = {tensor.layout for tensor in call.all_tensors.values()}
            self.extra_keyword_matches.update({call.op, get_operator(call.op).family, *layouts})

    def runtest(self) -> None:
        target = self._target
        outcome = target.check(self.case)
        reason = target.compare(self.case, outcome)
        self.opconform_result = Result(**{each.name: getattr(outcome, each.name) for each in fields(Result)})
        self.opconform_simulated = outcome.simulated
        if target.expectations:
            target.expectations.mark(outcome)
        if outcome.known is not None:
            pytest.xfail(printable(outcome.known))
        if outcome.inherited:
            pytest.xfail(f"inherited from the baseline: {outcome.status}")
        if outcome.status.fails or outcome.status is Status.INVALID:
            note = f"\nIt cannot be compared with the baseline: {printable(reason)}" if reason else ""
            pytest.fail(f"{self.location[0]}:{self.line}: {outcome}{note}", pytrace=False)
        if not outcome:
            raise pytest.skip.Exception(f"{outcome.status}: {describe_failure(outcome)}", _use_item_location=True)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line - 1, self.name
