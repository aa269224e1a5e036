"""What the simulated device remembers. Like a real one, it belongs to the whole process."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from opconform.simulator.settings import Settings

INTERNAL_FORMAT = "ALLOW_INTERNAL_FORMAT"
CONV_HF32 = "ALLOW_CONV_HF32"
MATMUL_HF32 = "ALLOW_MATMUL_HF32"
JIT_COMPILE = "jitCompile"
COMPATIBLE_IMPL = "COMPATIBLE_IMPL"

_CHIPS_BEFORE_910B = ("Ascend910A", "Ascend910P", "Ascend310P")


@dataclass
class State:
    settings: Settings = field(default_factory=Settings)
    installed: bool = False
    initialized: bool = False
    forked: bool = False
    #: torch_npu's option table. Switches hold "enable" or "disable".
    options: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    #: An error that the task queue has yet to raise. Once it has, the queue is closed, and drops every launch.
    queued_error: str | None = None
    queue_is_closed: bool = False
    #: With quirks: where each operator that was launched ran, as "aclnn", "aclop" or "cpu". Only the latest are kept.
    routes: deque[tuple[str, str]] = field(default_factory=lambda: deque(maxlen=256))
    warned: set[str] = field(default_factory=set)
    #: Why calls were skipped, for a test runner to read: the test may have caught the exception.
    missing: list[str] = field(default_factory=list)
    #: Is told the name of each aten operator that the device computes.
    observer: Callable[[str], None] | None = None

    def switch(self, option: str, on: bool) -> None:
        self.options[option] = "enable" if on else "disable"

    def is_on(self, option: str) -> bool:
        if option in self.options:
            return self.options[option] == "enable"
        if option in (INTERNAL_FORMAT, JIT_COMPILE):
            return self.is_before_910b()
        if option == COMPATIBLE_IMPL:
            return os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") == "1"
        return option == CONV_HF32

    def is_before_910b(self) -> bool:
        return self.settings.chip.startswith(_CHIPS_BEFORE_910B)

    def has_only_aclnn(self) -> bool:
        return self.settings.chip.startswith("Ascend950")

    def keeps_internal_formats(self) -> bool:
        return self.is_on(INTERNAL_FORMAT) and not self.has_only_aclnn()

    def initialize(self) -> None:
        if self.forked:
            raise RuntimeError("Cannot re-initialize NPU in forked subprocess. Use the 'spawn' start method.")
        if not self.settings.has_device:
            raise RuntimeError("no NPU device is visible")
        if not self.initialized:
            time.sleep(self.settings.start_seconds)
        self.initialized = True

    def after_fork(self) -> None:
        self.forked = self.initialized

    def synchronize(self) -> None:
        if self.error:
            raise RuntimeError(self.error)
        if self.queued_error:
            text, self.queued_error, self.queue_is_closed = self.queued_error, None, True
            raise RuntimeError(text)

    def warn_once(self, message: str) -> None:
        """torch_npu warns from C++, straight to descriptor 2, where `warnings` and `sys.stderr` see nothing."""
        if message not in self.warned and os.environ.get("TORCH_NPU_WARNING_DISABLE") != "1":
            self.warned.add(message)
            os.write(2, f"[W simulated NPU] Warning: {message}\n".encode())


state = State()
