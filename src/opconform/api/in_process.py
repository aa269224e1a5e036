"""Runs cases for the Python API in the caller's process, as a Python function's cases must."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from opconform.api.messages import CheckAnswer
from opconform.backends.base import Backend
from opconform.backends.functions import Functions
from opconform.backends.names import kernels_path
from opconform.backends.registry import open_backend
from opconform.cases.model import Case
from opconform.declaration.registry import is_built_in
from opconform.engine.check import CaseCheck
from opconform.engine.referee import Referee
from opconform.engine.referee_process import RefereeProcess
from opconform.engine.settings import CheckSettings
from opconform.engine.tampering import Changes, Fingerprint
from opconform.errors import UsageError
from opconform.numerics.allowances import Allowances
from opconform.results.model import Result, Status, too_large_for_the_device
from opconform.simulator import is_installed

_open_once = cache(open_backend)
#: Referees that wait for the next check. A forked child must not share its parent's.
_idle: list[RefereeProcess] = []
os.register_at_fork(after_in_child=_idle.clear)


def _open(name: str, allow: Allowances) -> Backend:
    if name.partition(":")[0] in ("sim", "auto") and not is_installed():
        raise UsageError(
            f"{name} may install the simulator in this process for good. Name a device, give your operator's file as "
            "operators=, or call opconform.simulator.install() first"
        )
    return open_backend(name, allow) if kernels_path(name) else _open_once(name, allow)  # a file may have changed


def as_backend(backend: Any, allow: Allowances, device: str = "cpu") -> Backend:
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, str):
        return _open(backend, allow)
    host = _open(str(getattr(backend, "DEVICE", None) or device), allow)
    label = getattr(backend, "__name__", "the given backend")
    if isinstance(backend, Mapping):
        return Functions(backend.get, host, label)
    if callable(backend) and not isinstance(backend, type):
        return Functions(lambda op: backend, host, label)
    return Functions(lambda op: getattr(backend, op, None), host, label)


@contextmanager
def _independent_referee() -> Iterator[RefereeProcess]:
    try:
        referee = _idle.pop()
    except IndexError:
        referee = RefereeProcess.spawn()
    try:
        yield referee
    finally:
        if referee.broken:
            referee.close()
        else:
            referee.release()
            _idle.append(referee)


def _check(case: Case, backend: Backend, settings: CheckSettings) -> Result:
    """An operator that this program registered exists nowhere else, so its reference has to run here."""
    with _independent_referee() as referee:
        check = CaseCheck(case, backend, settings, lambda op: referee if is_built_in(op) else Referee())
        result = check.run()
        return too_large_for_the_device(result) if check.out_of_memory else result


@cache
def _pristine() -> Fingerprint:
    with _independent_referee() as referee:
        return referee.run("opconform.engine.tampering:fingerprint")


def _withhold_doubtful_passes(cases: Sequence[Case], results: list[Result], settings: CheckSettings) -> None:
    """Afterwards, since a backend may change torch on its first call."""
    changes = None
    for case, result in zip(cases, results):
        for position, call in enumerate(case.calls):
            if result.status is Status.PASS and not is_built_in(call.op):
                changes = changes or Changes(_pristine())
                if doubt := changes.doubt(call, position, settings):
                    result.status, result.reason, result.closeness = Status.UNDECIDED, doubt, None


def run_here(cases: Sequence[Case], backend: Any, settings: CheckSettings, device: str) -> CheckAnswer:
    """The caller's inference mode, autocast and default device are set aside, since each would change the verdict."""
    # torch 2.6's get_default_device does not see `with torch.device(...)`.
    on_cpu = nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
    with warnings.catch_warnings(), torch.inference_mode(False), torch._C._DisableAutocast(), on_cpu:
        warnings.simplefilter("ignore")
        opened = as_backend(backend, settings.allow, device)
        results = [_check(case, opened, settings) for case in cases]
        _withhold_doubtful_passes(cases, results, settings)
        return CheckAnswer(results, opened.describe().simulated)
