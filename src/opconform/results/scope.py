"""Says what a verdict does not cover."""

from __future__ import annotations

import math
import re
from collections.abc import Collection

from opconform.results.gate import BACKWARD, Support
from opconform.results.run_info import GAVE_UP, RunInfo

#: Up to this many operators are named.
NAMED, UNCOVERED_NAMED = 4, 20


def _named(ops: Collection[str], conjunction: str = "and") -> str:
    if len(ops) > NAMED or not all(op.isidentifier() for op in ops):
        return f"{len(ops)} operator{'s' * (len(ops) > 1)}"
    *first, last = sorted(ops)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def share_that_ran(info: RunInfo, reached: Collection[str]) -> str:
    """For a partial run, sentences to follow the verdict, each after a space. `reached` operators have a result."""
    if not (left := sum(info.left_out.values())):
        return ""
    ran, given_up = max(info.planned - left, 0), _named(list(map(str, info.given_up))) if info.given_up else "operators"
    parts = [
        f"{count:,} of {given_up}, where nearly every case hung or crashed"
        if reason == GAVE_UP
        else f"{count:,} by {re.sub(r'[^ .0-9a-z+-]', '?', reason)}"
        for reason, count in info.left_out.items()
    ]
    share = math.floor(1000 * ran / max(info.planned, 1)) / 10
    text = f" The run is partial: {ran:,} of {info.planned:,} cases ran ({share:g}%). Left out: {'; '.join(parts)}."
    missing = set(map(str, info.operators_left_out)).difference(reached)
    return f"{text} No case of {_named(missing, 'or')} ran." if missing else text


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


def not_covered(info: RunInfo) -> str:
    """For a captured or watched program, a sentence to follow the verdict, after a space."""
    if not (names := [re.sub(r"[^\w:. ]", "?", name) for name in info.uncovered]):
        return ""
    more = f" and {len(names) - UNCOVERED_NAMED} more" if len(names) > UNCOVERED_NAMED else ""
    program = "program" if info.program else "captured program"
    return f" The {program} also ran what no case covers: {', '.join(names[:UNCOVERED_NAMED])}{more}."
