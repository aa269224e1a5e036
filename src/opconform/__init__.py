"""Checks a device's PyTorch operators against the CPU."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opconform.api import Outcome, assert_conforms, check
    from opconform.capturing.context import capture
    from opconform.custom.register import register_operator
    from opconform.errors import UsageError
    from opconform.numerics.kinds import Exact, SumOfTerms, Ulps
    from opconform.numerics.normalised import Normalised
    from opconform.numerics.steps import Steps
    from opconform.results.model import Status
    from opconform.version import __version__ as __version__

__all__ = [
    "Exact",
    "Normalised",
    "Outcome",
    "Status",
    "Steps",
    "SumOfTerms",
    "Ulps",
    "UsageError",
    "assert_conforms",
    "capture",
    "check",
    "register_operator",
]

# Imported on first use, so that the command line and the pytest plugin start without torch.
_MODULES = {
    **dict.fromkeys(("Outcome", "assert_conforms", "check"), "opconform.api"),
    **dict.fromkeys(("Exact", "SumOfTerms", "Ulps"), "opconform.numerics.kinds"),
    "Normalised": "opconform.numerics.normalised",
    "Steps": "opconform.numerics.steps",
    "register_operator": "opconform.custom.register",
    "capture": "opconform.capturing.context",
    "Status": "opconform.results.model",
    "UsageError": "opconform.errors",
    "__version__": "opconform.version",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'opconform' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
