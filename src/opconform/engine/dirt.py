"""Dirties fresh memory, so that an output element that no one wrote cannot be right by luck."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable

import torch

from opconform.backends.base import Backend

#: glibc's option that fills each allocation with the complement of a byte.
M_PERTURB = -6
#: By run. 0x7f is about 3.39e38 in float32 and bfloat16, and NaN in float16. The next run gets other bytes.
DIRT = (0x7F, 0xF3)

_mallopt: Callable[[int, int], int] | None = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else None


def dirty(backend: Backend, sizes: list[int], attempt: int) -> None:
    """Call just before the kernel, with the sizes in bytes of what it will return. `clean` undoes it."""
    byte = DIRT[attempt % len(DIRT)]
    if _mallopt is not None:
        _mallopt(M_PERTURB, byte ^ 0xFF)
    if _mallopt is None or backend.device.type != "cpu":
        # Caching allocators hand back the blocks that were just freed.
        blocks = [backend.place(torch.full((size,), byte, dtype=torch.uint8)) for size in sizes]
        del blocks


def clean() -> None:
    if _mallopt is not None:
        _mallopt(M_PERTURB, 0)
