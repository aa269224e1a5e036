"""Finds the devices that `auto` or `npu:all` stands for. That needs torch, so a worker does it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from opconform.backends.names import split_backends
from opconform.engine.messages import WorkerRequest
from opconform.engine.settings import CheckSettings
from opconform.engine.supervision import ask_once

if TYPE_CHECKING:
    from opconform.backends.base import Backend


@dataclass(frozen=True)
class _FindDevices(WorkerRequest[tuple[list[str], list[str]]]):
    name: str

    def run(self, backend: Backend | None, settings: CheckSettings) -> tuple[list[str], list[str]]:
        from opconform.backends.registry import resolve_backend

        return resolve_backend(self.name)


def resolve_backends(text: str, settings: CheckSettings) -> tuple[list[str], list[str]]:
    """Each device that `--backend` means, and notes for the user."""
    names: list[str] = []
    notes: list[str] = []
    for name in split_backends(text):
        if name == "auto" or name.endswith(":all"):
            found, notes = ask_once(_FindDevices(name), settings)
            names += found
        else:
            names.append(name)
    return list(dict.fromkeys(names)), notes
