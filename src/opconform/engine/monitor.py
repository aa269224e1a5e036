"""What a supervisor can see of a worker from outside."""

from __future__ import annotations

import re
import time
from contextlib import suppress

import psutil

from opconform.engine.machine import total_memory

#: The programs that Triton, torch's extensions, MLX and CANN start to compile a kernel.
_COMPILERS = re.compile(
    r"cc1(plus)?|(\S+-)?(gcc|g\+\+|cc|c\+\+|clang\S*|ld|as)(-\d+)?|nvcc|cicc|ptxas|ninja|ccec|bisheng"
)
#: Small cases that leave a worker with this share of the machine's memory have leaked it.
LEAKED_SHARE = 1 / 32
MEMORY_INTERVAL = 0.2
#: A look for a compiler reads every process of the machine, so there are few.
LOOKS_IN_A_TIMEOUT = 50


class ProcessMonitor:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._parent: psutil.Process | None = None
        with suppress(psutil.Error):
            self._parent = psutil.Process(pid).parent()
        self._first_size = self._size = 0
        self._measured = 0.0
        #: The start of the kernel that was last looked at, when that was, and how long it has had a compiler running.
        self._kernel = self._seen = self._compiling = 0.0

    def note_start(self) -> None:
        self.note_memory()
        self._first_size = self._size

    def note_memory(self) -> None:
        if time.monotonic() - self._measured > MEMORY_INTERVAL:
            self._measured = time.monotonic()
            with suppress(psutil.Error):
                self._size = psutil.Process(self._pid).memory_info().rss or self._size

    @property
    def has_grown(self) -> bool:
        return self._size - self._first_size > LEAKED_SHARE * total_memory()

    def is_orphan(self) -> bool:
        """Whether the process that started it has died."""
        try:
            return self._parent is None or not self._parent.is_running() or psutil.Process(self._pid).is_running()
        except psutil.NoSuchProcess:
            return self._parent is not None and self._parent.status() == psutil.STATUS_ZOMBIE

    def compile_seconds(self, kernel_started: float, timeout: float) -> float:
        """How long the running kernel has waited for a compiler. Ask often, since it only takes samples."""
        now = time.monotonic()
        if kernel_started != self._kernel:
            self._kernel, self._seen, self._compiling = kernel_started, kernel_started, 0.0
        if now - self._seen < timeout / LOOKS_IN_A_TIMEOUT:
            return self._compiling
        with suppress(psutil.Error):
            if any(_COMPILERS.fullmatch(each.name()) for each in psutil.Process(self._pid).children(recursive=True)):
                self._compiling += now - self._seen
        self._seen = now
        return self._compiling
