"""`.cases` files as pytest tests. The plugin imports this module when it meets the first."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pytest

from opconform.api import Outcome, check_cases
from opconform.backends.names import kernels_path
from opconform.cases.model import Case, short_hash
from opconform.cli.baseline import stored_baseline
from opconform.cli.config import configure
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable, UsageError
from opconform.expectations.file import Expectations
from opconform.language import read_cases
from opconform.pytest_plugin import OPTIONS, SIMULATED_PROPERTY
from opconform.reports.facts import regression_notes
from opconform.reports.text import describe_failure, printable
from opconform.results.baseline import Baseline
from opconform.results.model import Result, Status
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary
from opconform.specs import get_spec


@dataclass
class _Target:
    """The backend of a session: from the options, else from the project's opconform defaults."""

    backend: str
    settings: CheckSettings
    #: Why it cannot start, so that each test need not find out again.
    obstacle: str | None = None
    expectations: Expectations | None = None
    baseline: Baseline | None = None
    #: The baseline's backend, unless its results are stored.
    live_baseline: _Target | None = None

    @property
    def info(self) -> RunInfo:
        settings, allow = self.settings, self.settings.allow.texts()
        return RunInfo(
            self.backend, seed=settings.seed, check=settings.check, allow=allow, rerun_options=settings.options()
        )

    def compare(self, case: Case, result: Result) -> str | None:
        """Marks a result as inherited, or returns why it cannot be compared with the baseline."""
        if self.baseline is None:
            return None
        if self.live_baseline and (result.status.fails or self.baseline.is_empty):
            self.baseline.add(self.live_baseline.check(case).results)
        return self.baseline.mark(result, self.info)

    def check(self, case: Case) -> Outcome:
        if self.obstacle is None:
            try:
                return check_cases([case], self.backend, self.settings)
            except UsageError as error:
                reason = printable(error)
                self.obstacle = reason if isinstance(error, BackendUnavailable) else None
        pytest.fail(self.obstacle or reason, pytrace=False)


_TARGET = pytest.StashKey[_Target]()


def _warn(message: str) -> None:
    warnings.warn(pytest.PytestWarning(printable(message)), stacklevel=1)


def _target(config: pytest.Config) -> _Target:
    if _TARGET not in config.stash:
        given = {name: config.getoption(f"opconform_{name}") for name in OPTIONS}
        given["operators"] = [Path(file).absolute() for file in given["operators"] or ()]
        options = configure(**given)
        target = _Target(_located(options.backend), options.settings())
        if options.baseline is not None:
            target.baseline = stored_baseline(options.baseline, _warn)
            if target.baseline is None:
                target.live_baseline = _Target(_located(options.baseline), target.settings)
                target.baseline = Baseline(options.baseline, target.info)
        target.expectations = Expectations(options.expect.absolute(), _warn) if options.expect else None
        config.stash[_TARGET] = target
    return config.stash[_TARGET]


def _located(backend: str) -> str:
    """A kernels file's path is made absolute, since other tests may change the folder."""
    return str(kernels.absolute()) if (kernels := kernels_path(backend)) else backend


def session_failures(config: pytest.Config, stored: list[dict[str, Any]]) -> list[str]:
    """What fails the session though no test shows it. `stored` are its cases' results, as JSON."""
    results, target = list(map(Result.from_json, stored)), _target(config)
    info, summary = RunInfo(target.backend, seed=target.settings.seed), Summary(results)
    if target.expectations:
        afresh = Expectations(target.expectations.path)  # under pytest-xdist, other processes did the marking
        for result in results:
            afresh.mark(result)
        afresh.conclude(info, summary)
    nothing = f"Nothing was checked: {printable(target.backend)} ran none of the cases to a verdict."
    failures = regression_notes(info) + [nothing] * (not summary.checked_anything)
    if target.baseline and not target.live_baseline:
        try:
            target.baseline.require_a_shared_case(result.case for result in results)
        except UsageError as error:
            failures.append(printable(error))
    return failures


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
        self.opconform_result: Result | None = None
        self.add_marker("opconform")
        self.user_properties.append(("case", printable(case.id)))
        for call in case.calls:
            layouts = {tensor.layout for tensor in call.all_tensors.values()}
            self.extra_keyword_matches.update({call.op, get_spec(call.op).family, *layouts})

    def runtest(self) -> None:
        target = _target(self.config)
        outcome = target.check(self.case)
        reason = target.compare(self.case, outcome)
        self.opconform_result = Result(**{each.name: getattr(outcome, each.name) for each in fields(Result)})
        if outcome.simulated:
            self.user_properties.append((SIMULATED_PROPERTY, True))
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
