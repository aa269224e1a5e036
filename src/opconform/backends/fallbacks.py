"""Hears a device say that it has handed a call to the CPU."""

from __future__ import annotations

import os
import re
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from opconform.backends.base import Fallback

#: The words of MPS, of XPU and of torch_npu. Where they name the operator, a group has it.
_FALLBACK = re.compile(
    r"operator '([^']+)'.*(?:fall back to (?:run on the )?CPU|falling back to run on the CPU)"
    r"|Op fallback from XPU to CPU"
    r"|(\S+) is not supported by NPU currently.*running on CPU"
)


@contextmanager
def raising_on_warnings() -> Iterator[None]:
    """Raises `Fallback` for a Python warning of one. torch is made to repeat those that it would give only once."""
    always = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            yield
        finally:  # what the CPU raised says nothing about the device
            torch.set_warn_always(always)
            if names := _operators_in("\n".join(str(each.message) for each in heard)):
                raise Fallback(f"{names[0]} ran on the CPU")


def _operators_in(text: str) -> list[str]:
    return [match[1] or match[2] or "an operator" for match in _FALLBACK.finditer(text)]


class PrintedWarnings:
    """torch_npu prints most of its warnings from C++, to descriptor 2, and only once for each operator."""

    def __init__(self) -> None:
        self._stderr = _StderrTap()
        self._announced: set[str] = set()

    @contextmanager
    def raising(self) -> Iterator[None]:
        watch = _OperatorWatch(self._announced) if self._announced else None
        try:
            with self._stderr.listening(), watch or nullcontext():
                yield
        except Exception:
            self._report(watch)  # what the CPU raised says nothing about the device
            raise
        self._report(watch)

    def _report(self, watch: _OperatorWatch | None) -> None:
        if heard := _operators_in(self._stderr.heard):
            self._announced.update(name.partition(".")[0] for name in heard)
            raise Fallback(f"{heard[0]} ran on the CPU", once=True)
        if watch and watch.seen:
            raise Fallback(f"{watch.seen} ran on the CPU", once=True)


class _StderrTap:
    """Hears what C++ writes to descriptor 2, without keeping it from where it was going."""

    def __init__(self) -> None:
        self.heard = ""

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.heard = ""
        # A log that can be read back is left in place, so that it still gets the last words of a crash.
        with nullcontext() if _stderr_is_readable_file() else _stderr_through_file():
            start = os.fstat(2).st_size
            try:
                yield
            finally:
                self.heard = _read_stderr(start).decode(errors="replace")


def _stderr_is_readable_file() -> bool:
    try:
        os.pread(2, 1, 0)
    except OSError:
        return False
    return stat.S_ISREG(os.fstat(2).st_mode)


def _read_stderr(start: int) -> bytes:
    return os.pread(2, max(os.fstat(2).st_size - start, 0), start)


@contextmanager
def _stderr_through_file() -> Iterator[None]:
    with tempfile.TemporaryFile() as file, open(os.dup(2), "wb") as original:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            written = _read_stderr(0)
            os.dup2(original.fileno(), 2)
            original.write(written)


class _OperatorWatch(TorchDispatchMode):
    """Notices the device being given an operator whose one warning this process has already had."""

    def __init__(self, names: set[str]) -> None:
        super().__init__()
        self._names = names
        self.seen: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name().partition(".")[0]
        if name in self._names and any(isinstance(arg, Tensor) and not arg.is_cpu for arg in args):
            self.seen = name
        return func(*args, **(kwargs or {}))
