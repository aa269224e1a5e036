"""One test file's process: sets up the device, and has pytest collect and run the file."""

from __future__ import annotations

import io
import os
import sys
import time
import unittest
from collections.abc import Generator
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch

from opconform import simulator
from opconform.backends import clock
from opconform.compat import places
from opconform.compat.loading import is_helper, load_module
from opconform.compat.model import Collected, Started, TestOptions, TestOutcome
from opconform.compat.npu_watcher import NpuWatcher
from opconform.compat.routing import Router
from opconform.compat.strict.audit import Audit
from opconform.engine.machine import core_count
from opconform.engine.referee_process import RefereeProcess
from opconform.engine.settings import CheckSettings
from opconform.errors import UsageError, describe_error
from opconform.simulator.lacks import why_lacking
from opconform.simulator.state import state

_OUTPUT_KEPT = 2000


def run_file(
    settings: CheckSettings, job: TestOptions, file: str, done: set[str], pipe: Connection, scratch: str
) -> None:
    path = Path(os.path.abspath(file))
    places.given_names[str(path)] = file
    os.environ["SET_NPU_DEVICE"] = str(job.npu or 0)  # what torch_npu's TestCase reads
    referee = RefereeProcess.fork() if job.strict else None  # before the device and the test can change torch
    if job.npu is None:
        simulator.install()
    else:
        import_module("torch_npu").npu.set_device(job.npu)
    threads = os.environ.get("OMP_NUM_THREADS", "")
    torch.set_num_threads(max(int(threads), 1) if threads.isdecimal() else core_count())
    router = Router(job.routed_to, pipe, scratch) if job.routed_to else None
    audit = Audit(settings, on_hardware=job.npu is not None and not router, referee=referee) if referee else None
    run = _FileRun(path, file, done, pipe, router, audit)

    # A project's pytest options and the installed plugins are meant for other runs.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    sys.dont_write_bytecode = True
    top = Path.cwd() if path.is_relative_to(Path.cwd()) else path.parent
    options = ["-c", os.devnull, f"--rootdir={path.parent}", f"--confcutdir={top}", f"--basetemp={scratch}/tmp"]
    options += ["-p", "no:cacheprovider", "-p", "no:faulthandler", "--capture=no", "--assert=plain", "--tb=no"]
    clock.start()
    with NpuWatcher(router, audit).everywhere() if _is_watched(router, audit) else nullcontext():
        code = pytest.main([*options, f"-k {job.keyword}", str(path.parent)], [run])
    if run.refusal:
        pipe.send(UsageError(run.refusal))
    elif code in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR) and not run.collected:
        pipe.send(TestOutcome(file, "", "failed", run.error or "pytest could not start"))


def _is_watched(router: Router | None, audit: Audit | None) -> bool:
    """A plain run on a real NPU is left entirely alone."""
    return bool(simulator.is_installed() or router or audit)


def _why_skipped(error: BaseException) -> str | None:
    if isinstance(error, (unittest.SkipTest, pytest.skip.Exception)):
        return str(error)
    return why_lacking(error) if simulator.is_installed() else None


class _File(pytest.Module):
    fill_blanks = False

    def _getobj(self) -> ModuleType:
        return load_module(self.path, fill_blanks=self.fill_blanks)


class _FileRun:
    """A pytest plugin that collects one file, and sends each test's outcome to the supervisor."""

    def __init__(
        self, path: Path, file: str, done: set[str], pipe: Connection, router: Router | None, audit: Audit | None
    ) -> None:
        self._path, self._file, self._done, self._pipe = path, file, done, pipe
        self._router, self._audit = router, audit
        self._outcome = TestOutcome(file, "")
        self._printed = io.BytesIO()
        self.collected = False
        self.refusal = self.error = ""

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except Exception as error:
            self.error = f"a conftest.py cannot be loaded: {error}"
            raise

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """pytest's own report would show among a crash's last output."""
        config.pluginmanager.unregister(name="terminalreporter")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.error = describe_error(excinfo.value)

    def pytest_collection(self, session: pytest.Session) -> bool:
        """pytest's own collection goes by the extension, and reads brackets in a path as parameters."""
        items: list[pytest.Item] = []
        try:
            module = _File.from_parent(session, path=self._path)
            module.fill_blanks = _is_watched(self._router, self._audit)
            _ = module.obj
            items += session.genitems(module)
        except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
            self._send_file_error(error)
        try:
            session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=items)
        except pytest.UsageError as error:
            self.refusal = str(error)
            raise
        session.items = [item for item in items if _name(item) not in self._done]
        session.testscollected, session.testsfailed = len(session.items), 0
        self._pipe.send(Collected([_name(item) for item in session.items]))
        self.collected = True
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str, obj: Any) -> list[pytest.Item] | None:
        return [] if isinstance(collector, _File) and is_helper(collector.obj, obj) else None

    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any]) -> None:
        if call.when == "collect" and call.excinfo:
            self._send_file_error(call.excinfo.value, node.name)

    def _send_file_error(self, error: BaseException, name: str = "") -> None:
        if name in self._done:
            return
        if (reason := _why_skipped(error)) is not None:
            self._pipe.send(TestOutcome(self._file, name, "skipped", reason))
        else:
            reason = f"cannot be loaded: {describe_error(error)}"
            self._pipe.send(TestOutcome(self._file, name, "failed", reason, places.users_traceback(error)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        outcome = self._outcome = TestOutcome(self._file, _name(item))
        self._pipe.send(Started(outcome.name))
        clock.start()
        began = time.perf_counter()
        # Each test has a stream of its own. Under pytest's capture, one that closed it would fail all the rest.
        self._printed = io.BytesIO()
        stream = io.TextIOWrapper(self._printed, "utf-8", "backslashreplace", write_through=True)
        with redirect_stdout(stream), redirect_stderr(stream), self._audit.watching() if self._audit else nullcontext():
            result = yield
        outcome.seconds = time.perf_counter() - began
        # These are kept apart from exceptions, which the test may have caught.
        gaps, faults = list(state.missing), list[str]()
        state.missing.clear()
        if self._router:
            outcome.routed_calls, unsupported, faults = self._router.take_record()
            gaps += unsupported
        if self._audit:
            outcome.findings = self._audit.take_findings(_definition(item), passed=outcome.status == "passed")
        if faults and outcome.status != "failed":
            outcome.status, outcome.reason = "failed", faults[0]
        if gaps and outcome.status == "passed":
            outcome.status, outcome.reason = "skipped", "; ".join(list(dict.fromkeys(gaps))[:3])
        self._pipe.send(outcome)
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        """Hears of setup, call and teardown, and of each subtest. The first failure counts."""
        report = yield
        outcome = self._outcome
        if report.passed or outcome.status == "failed":
            return report
        if report.skipped:
            outcome.status = "skipped"
            if hasattr(report, "wasxfail"):
                outcome.reason = f"expected failure {report.wasxfail}".strip()
            else:
                outcome.reason = report.longrepr[2].removeprefix("Skipped: ")
        elif call.excinfo is None:
            outcome.status, outcome.reason = "failed", str(report.longrepr)
        elif reason := _why_skipped(call.excinfo.value):
            outcome.status, outcome.reason = "skipped", reason
        else:
            error = call.excinfo.value
            outcome.status, outcome.details = "failed", places.users_traceback(error)
            outcome.reason = describe_error(error)
            if isinstance(error, pytest.FixtureLookupError):
                outcome.reason = f"fixture {error.argname!r} not found"
            if not self._printed.closed and (printed := self._printed.getvalue().decode(errors="replace").strip()):
                outcome.details += f"\nit printed:\n{printed[-_OUTPUT_KEPT:]}"
        return report


def _name(item: pytest.Item) -> str:
    return "::".join(node.name for node in item.listchain()[2:])


def _definition(item: pytest.Item) -> Any:
    return getattr(item, "function", None)
