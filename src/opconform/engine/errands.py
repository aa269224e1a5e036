"""Questions that need torch, which a supervisor puts to a worker."""

from __future__ import annotations

from opconform.backends import registry
from opconform.engine.settings import CheckSettings


def resolve_backend(_: None, settings: CheckSettings, name: str) -> tuple[list[str], list[str]]:
    return registry.resolve_backend(name)
