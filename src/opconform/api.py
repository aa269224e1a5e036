"""Checking cases from Python."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import torch

from opconform.backends.base import Backend
from opconform.backends.functions import Functions
from opconform.backends.registry import open_backend
from opconform.cases.model import Case
from opconform.engine.check import check_case
from opconform.engine.settings import CHECKS, Settings
from opconform.errors import UsageError, suggest
from opconform.language import parse_case
from opconform.numerics.allowances import Allowances
from opconform.results.model import Result

BackendLike = str | os.PathLike[str] | torch.device | Backend | Callable[..., Any] | Mapping[str, Any] | ModuleType


def as_backend(backend: BackendLike, allow: Allowances, device: str | torch.device = "cpu") -> Backend:
    if isinstance(backend, Backend):
        return backend
    if isinstance(backend, (str, os.PathLike, torch.device)):
        return open_backend(str(backend), allow)
    host = open_backend(str(getattr(backend, "DEVICE", device)), allow)
    label = getattr(backend, "__name__", "the given kernels")
    if isinstance(backend, Mapping):
        return Functions(backend.get, host, label)
    if callable(backend):
        return Functions(lambda op: backend, host, label)
    return Functions(lambda op: getattr(backend, op, None), host, label)


def check(
    case: str | Case,
    backend: BackendLike = "auto",
    *,
    device: str | torch.device = "cpu",
    seed: int = 0,
    allow: str | Iterable[str] = (),
    check: str = "bounds",
) -> Result:
    """Run one case in this process, and judge it."""
    if check not in CHECKS:
        raise UsageError(f"unknown check {check!r}; {suggest(check, CHECKS)}")
    settings = Settings(seed, check, Allowances.parse([allow] if isinstance(allow, str) else allow))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parsed = parse_case(case) if isinstance(case, str) else case
        return check_case(parsed, as_backend(backend, settings.allow, device), settings)
