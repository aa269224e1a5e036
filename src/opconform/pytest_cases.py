"""`.cases` files as pytest tests. The plugin imports this module when it meets the first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from opconform.api import Outcome, check_cases
from opconform.backends.names import kernels_path
from opconform.cases.model import Case, short_hash
from opconform.cli.config import configure
from opconform.engine.settings import Settings
from opconform.errors import BackendUnavailable, UsageError
from opconform.expectations.file import Expectations
from opconform.language import read_cases
from opconform.pytest_plugin import OPTIONS, SIMULATED_PROPERTY
from opconform.reports.text import describe_failure, printable
from opconform.results.model import Status
from opconform.specs import get_spec


@dataclass
class _Target:
    """The backend of a session: from the options, else from the project's opconform defaults."""

    backend: str
    settings: Settings
    #: Why it cannot start, so that each test need not find out again.
    obstacle: str | None = None
    expectations: Expectations | None = None

    def check(self, case: Case) -> Outcome:
        if self.obstacle is None:
            try:
                return check_cases([case], self.backend, self.settings)
            except UsageError as error:
                reason = printable(error)
                self.obstacle = reason if isinstance(error, BackendUnavailable) else None
        pytest.fail(self.obstacle or reason, pytrace=False)


_TARGET = pytest.StashKey[_Target]()


def _target(config: pytest.Config) -> _Target:
    if _TARGET not in config.stash:
        given = {name: config.getoption(f"opconform_{name}") for name in OPTIONS}
        given["operators"] = [Path(file).absolute() for file in given["operators"] or ()]
        options = configure(**given)
        kernels = kernels_path(options.backend)  # absolute, since other tests may change the folder
        target = _Target(str(kernels.absolute()) if kernels else options.backend, options.settings())
        target.expectations = Expectations(options.expect) if options.expect else None
        config.stash[_TARGET] = target
    return config.stash[_TARGET]


class CasesFile(pytest.File):
    def collect(self) -> Iterator[CaseItem]:
        lines: dict[Case, int] = {}
        try:
            _target(self.config)  # it imports the user's operators
            for case, origin in read_cases(self.path, self.nodeid or self.path.name):
                lines.setdefault(case, int(origin.rpartition(":")[2]))
        except UsageError as error:
            raise self.CollectError(printable(error)) from None
        for case, line in lines.items():
            # `-k` cannot take a case line, so the name is made of words.
            name = "-".join(
                [case.last.op, case.last.input.dtype, *["grad"] * bool(case.last.grad), short_hash(case.id)]
            )
            yield CaseItem.from_parent(self, name=name, case=case, line=line)


class CaseItem(pytest.Item):
    def __init__(self, *, case: Case, line: int, **node: Any) -> None:
        super().__init__(**node)
        self.case, self.line = case, line
        self.add_marker("opconform")
        self.user_properties.append(("case", printable(case.id)))
        for call in case.calls:
            layouts = {tensor.layout for tensor in call.all_tensors.values()}
            self.extra_keyword_matches.update({call.op, get_spec(call.op).family, *layouts})

    def runtest(self) -> None:
        target = _target(self.config)
        outcome = target.check(self.case)
        if outcome.simulated:
            self.user_properties.append((SIMULATED_PROPERTY, True))
        if target.expectations:
            target.expectations.mark(outcome)
        if outcome.known is not None:
            pytest.xfail(printable(outcome.known))
        if outcome.status.fails or outcome.status is Status.INVALID:
            pytest.fail(f"{self.location[0]}:{self.line}: {outcome}", pytrace=False)
        if not outcome:
            raise pytest.skip.Exception(f"{outcome.status}: {describe_failure(outcome)}", _use_item_location=True)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self.line - 1, self.name
