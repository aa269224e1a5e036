"""Runs cases for the Python API in the caller's process, as a Python function's cases must."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch

from opconform.backends.base import Backend
from opconform.backends.functions import Functions
from opconform.backends.names import kernels_path
from opconform.backends.registry import open_backend
from opconform.cases.model import Case
from opconform.engine.check import check_case
from opconform.engine.settings import Settings
from opconform.errors import UsageError
from opconform.isolated import Answer
from opconform.numerics.allowances import Allowances
from opconform.simulator import is_installed

_open_once = cache(open_backend)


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


def run_here(cases: Iterable[Case], backend: Any, settings: Settings, device: str) -> Answer:
    """The caller's inference mode, autocast and default device are set aside, since each would change the verdict."""
    # torch 2.6's get_default_device does not see `with torch.device(...)`.
    on_cpu = nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
    with warnings.catch_warnings(), torch.inference_mode(False), torch._C._DisableAutocast(), on_cpu:
        warnings.simplefilter("ignore")
        opened = as_backend(backend, settings.allow, device)
        return Answer([check_case(case, opened, settings) for case in cases], opened.describe().simulated)
