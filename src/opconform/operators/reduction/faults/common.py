"""What the family's faults share."""

from __future__ import annotations

from typing import Any

from opconform.operators.invocation import Invocation
from opconform.operators.reduction.views import as_rows, from_rows, length
from opconform.operators.tricks import GITHUB, Change, has_empty_tensor, wrong_output

FLAGGEMS_ISSUE = GITHUB + "flagos-ai/FlagGems/issues/"


def computed_by(call: Invocation, reduce: Change, *, when: object) -> Any:
    """A reduction whose output is `reduce` of the rows."""
    return wrong_output(call, lambda right: reduce(as_rows(call)).reshape(right.shape), when=when)


def in_rows(call: Invocation, change: Change) -> Change:
    """`change` of rows, as a change of a tensor that has the input's slices."""
    return lambda tensor: from_rows(call, change(as_rows(call, tensor)))


def with_tail(call: Invocation, block: int, value: float, *, when: object) -> Any:
    """What follows the last whole block of each slice is read as `value`."""
    result, start = call.correct(), length(call) // block * block
    if not when or has_empty_tensor(call) or start in (0, length(call)):
        return result
    rows = as_rows(call).detach().clone()
    rows[:, start:] = value
    return wrong_output(call, lambda _: call.wide(input=from_rows(call, rows)), when=True)
