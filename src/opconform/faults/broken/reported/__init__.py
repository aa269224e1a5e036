"""Faults modelled on public reports of wrong results.

Each trigger follows its report. Where a report gives no cause, the wrong values are a guess. None was run on the
backend concerned.
"""

from __future__ import annotations

from typing import Any

from opconform.faults.library import Invocation

GITHUB = "https://github.com/"


def spelled_out(call: Invocation, name: str, rank: int) -> tuple[Any, ...]:
    """A per-axis argument with one entry for each axis, also where it was given as a list of one."""
    return (call.each(name, rank) * rank)[:rank]
