"""The `sim` backend: the real NPU driver, on the stand-in."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from opconform.backends.base import Description, Script
from opconform.backends.npu import NOTHING_ALLOWED, NpuBackend
from opconform.errors import BackendUnavailable
from opconform.numerics.allowances import Allowances
from opconform.simulator import Settings, install
from opconform.simulator.memory import to_device, to_host

if TYPE_CHECKING:
    from opconform.cases.model import Call

#: HF32 really rounds here, so that a driver that left it on would fail its cases.
HARNESS_SETTINGS = Settings(hf32_rounds=True)
#: One of each generation.
CHIPS = ("Ascend910A", "Ascend310P3", "Ascend910B1", "Ascend950")


def with_quirks(chip: str) -> Settings:
    known = {each.lower(): each for each in CHIPS}
    if chip.lower() not in known:
        raise BackendUnavailable(f"the simulator has no chip {chip!r}; choose from {', '.join(CHIPS)}")
    return replace(HARNESS_SETTINGS, chip=known[chip.lower()], quirks=True)


class SimBackend(NpuBackend):
    allocates_on_host = True
    host_copies = 4.0  # on each side, and widened to float32

    def __init__(
        self, index: int = 0, allow: Allowances = NOTHING_ALLOWED, settings: Settings = HARNESS_SETTINGS
    ) -> None:
        self._settings = settings
        install(settings)
        super().__init__(index, allow)

    # The two transfers skip the dispatcher, through which they would be a fifth of a run's time.
    def place(self, buffer: Tensor) -> Tensor:
        return super().place(buffer) if self._settings.quirks else to_device(buffer.clone())

    def fetch(self, tensor: Tensor) -> Tensor:
        self.synchronize()
        return tensor.detach() if tensor.is_cpu else to_host(tensor)

    def silent_fallback(self, call: Call) -> str | None:
        return super().silent_fallback(call) if self._settings.quirks else None

    def describe(self) -> Description:
        real = super().describe()
        return replace(real, device=f"simulated {real.device}", simulated=True)

    def script(self, call: Call) -> Script:
        real = super().script(call)
        stand_in = f"from opconform.simulator import Settings, install\ninstall({self._settings!r})\n"
        return replace(real, setup=stand_in + real.setup)
