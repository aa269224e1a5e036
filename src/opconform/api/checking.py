"""`check` and `assert_conforms`: they read their arguments, and choose the process in which the cases run."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opconform.api.isolated import run_isolated
from opconform.api.outcome import Outcome
from opconform.backends.names import kernels_path
from opconform.cases.model import Case
from opconform.custom.files import REGISTERED_IN, import_operators
from opconform.engine.messages import Task
from opconform.engine.settings import CHECKS, CheckSettings
from opconform.errors import CaseError, UsageError, suggest
from opconform.language import parse_line
from opconform.numerics.allowances import Allowances
from opconform.results.model import Status

_UNCHECKED = [status.value for status in Status if not status.checked and status is not Status.INVALID]

PathLike = str | os.PathLike[str]


def check(
    case: str | Case,
    backend: Any = "auto",
    *,
    device: Any = "cpu",
    seed: int = 0,
    allow: str | Iterable[str] = (),
    check: str = "bounds",
    check_strides: bool = False,
    timeout: float = CheckSettings.timeout,
    operators: PathLike | Iterable[PathLike] = (),
) -> Outcome:
    """Run a case line, which may be a grid, and judge it.

    A `backend` given by name or path runs in a worker process, which stays open for later calls. A function, a
    mapping or module of functions, or a `Backend` runs in this process, with its tensors on `device`.
    Raises `UsageError` for a line that cannot be read, or a backend that cannot start.
    """
    if check not in CHECKS:
        raise UsageError(f"unknown check {check!r}; {suggest(check, CHECKS)}")
    if not 0 < timeout < math.inf:
        raise UsageError(f"timeout must be above 0, not {timeout}")
    torch = sys.modules.get("torch")
    if isinstance(backend, os.PathLike) or (torch and isinstance(backend, torch.device)):
        backend = str(backend)
    files = [Path(file) for file in ([operators] if isinstance(operators, (str, os.PathLike)) else operators)]
    import_operators(files, backend if isinstance(backend, str) else "")
    allowed = Allowances.parse([allow] if isinstance(allow, str) else allow)
    settings = CheckSettings(seed, check, allowed, timeout=timeout, check_strides=check_strides)
    return check_cases(_cases(case), backend, settings, str(device))


def _cases(case: str | Case) -> list[Case]:
    if not isinstance(case, (str, Case)):
        raise UsageError(f"a case is a line of text, such as 'pad(f32[2,3], (1,1))'; not a {type(case).__name__}")
    cases = [case] if isinstance(case, Case) else list(dict.fromkeys(parse_line(case)))
    if not cases:
        raise CaseError("the line holds no case")
    return cases


def check_cases(cases: Sequence[Case], backend: Any, settings: CheckSettings, device: str = "cpu") -> Outcome:
    """In a worker, unless the backend or one of the operators exists only in this process."""
    homes = {REGISTERED_IN[call.op] for case in cases for call in case.calls if call.op in REGISTERED_IN}
    if isinstance(backend, str) and None not in homes:
        kernels = kernels_path(backend)
        files = {*settings.operator_paths(), *filter(None, homes)}
        needed = sorted({str(file.resolve()) for file in files} - {str(kernels and kernels.resolve())})
        settings = replace(settings, operator_files=tuple(needed))
        answer = run_isolated([Task.of(case) for case in cases], backend, settings)
    else:
        from opconform.api.in_process import run_here

        answer = run_here(cases, backend, settings, device)
    return Outcome(*answer)


def assert_conforms(
    case: str | Case, backend: Any = "auto", *, tolerate: Iterable[str] = (), **options: Any
) -> Outcome:
    """`check`, raising `AssertionError` unless every case passes, or `CaseError` if the CPU rejects one.

    `tolerate` names statuses that check nothing, such as "unsupported", which some cases of a grid may have.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    tolerated = [tolerate] if isinstance(tolerate, str) else list(tolerate)
    for status in tolerated:
        if status not in _UNCHECKED:
            raise UsageError(f"cannot tolerate {status!r}; choose from {', '.join(_UNCHECKED)}")
    outcome = check(case, backend, **options)
    if outcome.status is Status.INVALID:
        raise CaseError(str(outcome))
    if {result.status.value for result in outcome.results}.difference(tolerated) != {Status.PASS.value}:
        raise AssertionError(str(outcome))
    return outcome
