"""What a `--backend` text refers to. No torch."""

from __future__ import annotations

from importlib.metadata import entry_points
from pathlib import Path

ENTRY_POINT_GROUP = "opconform.backends"
TORCH_DEVICES = ("npu", "cuda", "mps", "xpu", "cpu")


def kernels_path(name: str) -> Path | None:
    return Path(name).expanduser() if name.lower().endswith(".py") else None


def known_backends() -> list[str]:
    return [*TORCH_DEVICES, *sorted({entry.name for entry in entry_points(group=ENTRY_POINT_GROUP)})]


def is_backend(name: str) -> bool:
    """Whether it is a backend's name, rather than a path."""
    return name.partition(":")[0].lower() in ("auto", *known_backends())


def split_backends(text: str) -> list[str]:
    """`npu:0,npu:1` as two. The commas of a file's name, or of one backend's argument, stay."""
    parts = [part.strip() for part in text.split(",")]
    one_kind = len({part.partition(":")[0] for part in parts}) == 1
    if one_kind or not (kernels_path(text) or any(part.partition(":")[0] not in known_backends() for part in parts)):
        return parts
    return [text]
