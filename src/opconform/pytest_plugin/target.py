"""What a pytest session checks its cases on and compares them with."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from opconform.api import Outcome, check_cases
from opconform.backends.names import kernels_path
from opconform.cases.model import Case
from opconform.engine.settings import CheckSettings
from opconform.errors import BackendUnavailable, UsageError
from opconform.expectations.file import Expectations
from opconform.reports.facts import regression_notes
from opconform.reports.text import printable
from opconform.results.baseline import Baseline
from opconform.results.model import Result
from opconform.results.run_info import RunInfo
from opconform.results.summary import Summary
from opconform.runs.baseline import stored_baseline
from opconform.runs.config import configure


@dataclass
class Target:
    """The backend of a session: from the options, else from the project's opconform defaults."""

    backend: str
    settings: CheckSettings
    #: Why it cannot start, so that each test need not find out again.
    obstacle: str | None = None
    expectations: Expectations | None = None
    baseline: Baseline | None = None
    #: The baseline's backend, unless its results are stored.
    live_baseline: Target | None = None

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


_TARGET = pytest.StashKey[Target]()


def _warn(message: str) -> None:
    warnings.warn(pytest.PytestWarning(printable(message)), stacklevel=1)


def session_target(config: pytest.Config, given: dict[str, Any]) -> Target:
    """The first call makes it from the plugin's options, and imports the user's operators."""
    if _TARGET not in config.stash:
        operators = [Path(file).absolute() for file in given["operators"] or ()]
        options = configure(**{**given, "operators": operators})
        target = Target(_located(options.backend), options.settings())
        if options.baseline is not None:
            target.baseline = stored_baseline(options.baseline, _warn)
            if target.baseline is None:
                target.live_baseline = Target(_located(options.baseline), target.settings)
                target.baseline = Baseline(options.baseline, target.info)
        target.expectations = Expectations(options.expect.absolute(), _warn) if options.expect else None
        config.stash[_TARGET] = target
    return config.stash[_TARGET]


def _located(backend: str) -> str:
    """A kernels file's path is made absolute, since other tests may change the folder."""
    return str(kernels.absolute()) if (kernels := kernels_path(backend)) else backend


def session_failures(config: pytest.Config, given: dict[str, Any], stored: list[dict[str, Any]]) -> list[str]:
    """What fails the session though no test shows it. `stored` are its cases' results, as JSON."""
    results, target = list(map(Result.from_json, stored)), session_target(config, given)
    info, summary = RunInfo(target.backend, seed=target.settings.seed), Summary(results)
    if target.expectations:
        afresh = Expectations(target.expectations.path)  # under pytest-xdist, other processes did the marking
        for result in results:
            afresh.mark(result)
        afresh.conclude(info, summary)
    failures = regression_notes(info)
    if not summary.checked_anything:
        failures.append(f"Nothing was checked: {printable(target.backend)} ran none of the cases to a verdict.")
    if target.baseline and not target.live_baseline:
        try:
            target.baseline.require_a_shared_case(result.case for result in results)
        except UsageError as error:
            failures.append(printable(error))
    return failures
