"""Dirties fresh memory, so that an output element that no one wrote cannot be right by luck."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable

import torch

from opconform.backends.base import Backend

#: glibc's option that fills each allocation with the complement of a byte.
M_PERTURB = -6
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
#: By run. 0x7f is about 3.39e38 in float32 and bfloat16, and NaN in float16. The next run gets other bytes.
DIRT = (0x7F, 0xF3)

_mallopt: Callable[[int, int], int] | None = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else None


def uses_host_memory(backend: Backend) -> bool:
    """glibc's settings hold for the whole process, a driver's threads included, and reach no device's memory."""
    return backend.device.type == "cpu" or backend.allocates_on_host


def dirty(backend: Backend, sizes: list[int], attempt: int) -> None:
    """Call just before the kernel, with the sizes in bytes of what it will return. `clean` undoes it."""
    byte = DIRT[attempt % len(DIRT)]
    if _mallopt is not None and uses_host_memory(backend):
        _mallopt(M_PERTURB, byte ^ 0xFF)
    else:
        # Caching allocators hand back the blocks that were just freed.
        blocks = [backend.place(torch.full((size,), byte, dtype=torch.uint8)) for size in sizes]
        del blocks


def keep_freed_memory() -> None:
    """For a worker: have glibc reuse freed memory, rather than return it and fault its pages in again."""
    if _mallopt is not None:
        _mallopt(M_ARENA_MAX, 1)
        _mallopt(M_MMAP_THRESHOLD, 2**25)
        _mallopt(M_TRIM_THRESHOLD, 2**27)


def clean() -> None:
    if _mallopt is not None:
        _mallopt(M_PERTURB, 0)
