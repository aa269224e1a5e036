"""Tells a worker's supervisor how long the kernel has been running. Without a supervisor it does nothing of note."""

from __future__ import annotations

import time
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager

#: When the kernel started, or 0 while none runs; whether one has run in this case; and whether the worker is testing
#: itself between two cases. Workers share theirs.
STARTED, TOUCHED, TESTING = range(3)
cells: MutableSequence[float] = [0.0, 0.0, 0.0]
#: All the time spent in `untimed` so far.
untimed_seconds = 0.0


def start(grace: float = 0.0) -> None:
    """The first `grace` seconds do not count."""
    cells[STARTED], cells[TOUCHED] = time.monotonic() + grace, 1.0


def stop() -> None:
    cells[STARTED] = 0.0


@contextmanager
def untimed() -> Iterator[None]:
    """For work such as compiling, which counts neither as a hang nor as device time."""
    global untimed_seconds
    was_running, began = cells[STARTED], time.perf_counter()
    stop()
    try:
        yield
    finally:
        untimed_seconds += time.perf_counter() - began
        if was_running:
            start()
