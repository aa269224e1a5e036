"""Checks a device's PyTorch operators against the CPU."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opconform.api import check

__version__ = "0.1.0"
__all__ = ["check"]

# Imported on first use, so that the command line and the pytest plugin start without torch.
_HOMES = {"check": "opconform.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'opconform' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
