"""The cores and the memory that this process may use, and how another one ended."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
MOST_THREADS = 8


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def large_case_threads() -> int:
    """Each holds a block of the reference, so that more of them would need more memory."""
    return min(core_count(), MOST_THREADS)


def total_memory() -> int:
    """A container's limit counts, since passing it kills the process."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def available_memory() -> int:
    return min(psutil.virtual_memory().available, total_memory())


def describe_exit(code: int | None) -> str:
    if code is None:
        return "the worker stopped answering"
    if code >= 0:
        return f"the process exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"the process was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
