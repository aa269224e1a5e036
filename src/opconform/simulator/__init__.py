"""A simulated `npu` torch device and a stand-in `torch_npu`. Importing this package installs neither."""

from __future__ import annotations

from opconform.errors import BackendUnavailable
from opconform.simulator.settings import Settings
from opconform.simulator.state import state

__all__ = ["Settings", "install", "is_installed", "why_unavailable"]


def is_installed() -> bool:
    return state.installed


def why_unavailable() -> str | None:
    """Why this process cannot host the simulator, or None if it can."""
    from opconform.simulator import internals

    return None if state.installed else internals.obstacle()


def install(settings: Settings | None = None) -> None:
    """Make `npu` a torch device and `torch_npu` importable, for the rest of this process.

    A later call changes nothing but the settings, if it gives any.
    """
    if reason := why_unavailable():
        raise BackendUnavailable(f"the simulated NPU cannot start: {reason}")
    if settings is not None:
        state.settings = settings
    if not state.installed:
        from opconform.simulator import device, package

        device.register(package.publish().npu)
        state.installed = True
