"""How many threads torch gets for a case."""

from __future__ import annotations

import torch

from opconform.engine.machine import large_case_threads


def use_threads(large: bool) -> None:
    """By the case alone, never by --jobs: torch's CPU kernels round differently on more threads."""
    threads = large_case_threads() if large else 1
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
