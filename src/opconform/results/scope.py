"""Says what a green verdict does not cover."""

from __future__ import annotations

from collections.abc import Collection

from opconform.results.gate import BACKWARD, Support

#: Up to this many operators are named.
NAMED = 4


def _named(ops: Collection[str]) -> str:
    if len(ops) > NAMED or not all(op.isidentifier() for op in ops):
        return f"{len(ops)} operator{'s' * (len(ops) > 1)}"
    *first, last = sorted(ops)
    return f"{', '.join(first)} and {last}" if first else last


def limits_of(support: Support, unchecked: int, total: int) -> str:
    """Sentences to follow the verdict, each after a space."""
    if not unchecked:
        return ""
    text = f" Not checked: {unchecked:,} of the {total:,} cases."
    checked = {cell.op for cell, counts in support.items() if counts.checked}
    if missing := {cell.op for cell in support} - checked:
        few = len(checked) <= NAMED < len(missing)
        text += f" Nothing of {_named(missing)} was checked{f', only {_named(checked)}' * few}."
    backward = {cell: counts for cell, counts in support.items() if cell.direction == BACKWARD and cell.op in checked}
    differentiated = {cell.op for cell, counts in backward.items() if counts.checked}
    if forward_only := {cell.op for cell in backward} - differentiated:
        text += f" No backward pass{f' of {_named(forward_only)}' * bool(differentiated)} was checked."
    if dtypes := {cell.dtype for cell in support} - {cell.dtype for cell, counts in support.items() if counts.checked}:
        text += f" Nothing in {', '.join(sorted(filter(str.isalnum, dtypes)))} was checked."
    return text
