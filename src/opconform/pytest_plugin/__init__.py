"""The pytest plugin. Every pytest run loads it, so it imports nothing until it is used."""

from __future__ import annotations

import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_SIMULATED_PROPERTY = "opconform_simulated"
_PASSED_OVER = pytest.StashKey[bool]()

#: Each is `--opconform-NAME`, and means what `--NAME` means to `opconform run`.
_OPTIONS: dict[str, dict[str, Any]] = {
    "backend": {"metavar": "B", "help": "Where .cases files run: auto (default), npu, cpu, sim, a kernels.py, ..."},
    "operators": {"metavar": "FILE", "action": "append", "help": "A Python file that registers your own operators."},
    "allow": {"metavar": "KIND[:OP]", "action": "append", "help": "Declare a lower precision, such as tf32."},
    "expect": {"metavar": "FILE", "type": Path, "help": "Known failures, which count as xfailed."},
    "baseline": {"metavar": "B|DIR", "help": "A backend or a results folder. What it fails alike counts as xfailed."},
    "check": {"metavar": "bounds|rtol", "help": "Per-element bounds (default), or torch_npu's rule."},
    "check_strides": {"action": "store_true", "default": None, "help": "Fail a result in another memory format."},
    "seed": {"metavar": "N", "type": int, "help": "Seed of the input data. Default: 0."},
    "timeout": {"metavar": "SECONDS", "type": float, "help": "For one run of a kernel. Default: 60."},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opconform", "operator conformance")
    for name, details in _OPTIONS.items():
        group.addoption(f"--opconform-{name.replace('_', '-')}", **details)
    group.addoption("--opconform-sim", action="store_true", help="Give tests the simulated NPU and its torch_npu.")
    parser.addini("opconform_files", "Patterns of the .cases files to collect.", type="args", default=None)


def _given_options(config: pytest.Config) -> dict[str, Any]:
    """An option that was not given is None."""
    return {name: config.getoption(f"opconform_{name}") for name in _OPTIONS}


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.opconform_sim:  # a conftest.py may import torch_npu
        _install_simulator()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "opconform: a case from a .cases file")
    config.pluginmanager.register(_WholeSession())
    if config.getoption("opconform_sim"):
        _install_simulator()


class _WholeSession:
    """Fails a session whose cases checked nothing, or that does worse than its expectations file records."""

    def __init__(self) -> None:
        self._results: list[dict[str, Any]] = []

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        if call.when == "call" and getattr(item, "opconform_simulated", False):
            item.user_properties.append((_SIMULATED_PROPERTY, True))
        report = (yield).get_result()
        if call.when == "call" and (result := getattr(item, "opconform_result", None)):
            report.opconform_result = json.dumps(result.to_json())  # pytest-xdist carries plain text home

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "opconform_result", None):
            self._results.append(json.loads(result))

    @pytest.hookimpl(tryfirst=True)  # before the JUnit file is written
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._results or hasattr(session.config, "workerinput"):
            return
        from opconform.pytest_plugin.target import session_failures

        if failures := session_failures(session.config, _given_options(session.config), self._results):
            name = "opconform::all cases"
            report = pytest.TestReport(name, ("opconform", None, name), {}, "failed", "\n".join(failures), "call")
            session.config.hook.pytest_runtest_logreport(report=report)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def _install_simulator() -> None:
    from opconform.errors import UsageError

    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")  # or a real torch_npu takes the device's place
    from opconform.simulator import install

    try:
        install()
    except UsageError as error:
        raise pytest.UsageError(f"--opconform-sim: {error}") from None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix != ".cases":
        return None
    if not parent.session.isinitpath(file_path) and not _is_wanted(file_path, parent.config):
        return None
    from opconform.pytest_plugin.cases import CasesFile

    return CasesFile.from_parent(parent, path=file_path, options=_given_options(parent.config))


def _is_wanted(path: Path, config: pytest.Config) -> bool:
    """A run that does not ask for opconform takes only test_*.cases: any other may be some test's data."""
    if (patterns := config.getini("opconform_files")) is not None:
        return any(map(path.match, patterns))
    if any(value is not None for value in _given_options(config).values()) or path.name.startswith("test_"):
        return True
    config.stash[_PASSED_OVER] = True
    return False


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if _PASSED_OVER in config.stash:
        terminalreporter.write_line("Some .cases files were not collected; --opconform-backend B runs them.")
    reports = (report for some in terminalreporter.stats.values() for report in some)
    properties = (each for report in reports for each in getattr(report, "user_properties", ()))
    if config.getoption("opconform_sim") or any(each[0] == _SIMULATED_PROPERTY for each in properties):
        from opconform.reports.text import SIMULATED

        terminalreporter.write_line(SIMULATED, yellow=True)
