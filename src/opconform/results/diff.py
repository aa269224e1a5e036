"""What changed from one run to another."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from opconform.results.error_text import gist
from opconform.results.model import OF_VALUES, Result, Status
from opconform.results.run_info import RunInfo

#: Much closer: this many times the share of its bound that it used, and at least this much more.
CLOSER_FACTOR, CLOSER_STEP = 2.0, 0.25
#: Slower: this many times the old time, plus a margin for the scheduler and the clock.
SLOWER_FACTOR, SLOWER_MARGIN_SECONDS = 2.0, 0.002
#: Kernels of microseconds vanish in that margin, but the median over this many cases of an operator is steady.
MEDIAN_CASES = 20
#: Much worse: this many times the error, or the wrong elements; or fewer times, if that makes the error gross.
WORSE_FACTOR, GROSS_FACTOR, GROSS_ERROR = 10, 4, 0.5
#: Fewer wrong elements than this come and go with the data.
MANY_WRONG = 32


class ChangeKind(Enum):
    BROKE = auto()
    FIXED = auto()
    UNCHECKED = auto()
    NOW_CHECKED = auto()
    FAILS_DIFFERENTLY = auto()
    WORSE = auto()
    CLOSER = auto()
    SLOWER = auto()
    ONLY_OLD = auto()
    ONLY_NEW = auto()


class Before(NamedTuple):
    """All that is kept in memory of an old result."""

    status: Status
    closeness: float | None
    seconds: float | None
    failure: Result | None = None


class Change(NamedTuple):
    case: str
    old: Before | None
    new: Result | None
    #: Orders the changes of one kind, the largest first.
    size: float = 0.0


class SlowerOperator(NamedTuple):
    op: str
    median: float
    cases: int


@dataclass
class Diff:
    changes: dict[ChangeKind, list[Change]] = field(default_factory=lambda: {kind: [] for kind in ChangeKind})
    slower_operators: list[SlowerOperator] = field(default_factory=list)
    old_total: int = 0
    new_total: int = 0
    new_checked: int = 0
    shared: int = 0
    still_failing: int = 0
    #: For the gate: failures that became worse, and cases that were checked and no longer are.
    worse: int = 0
    lost: int = 0


class _Key(NamedTuple):
    case: str
    #: A watched program makes one call in several layers, and several times in each.
    layer: str | None = None
    occurrence: int = 0


def _keyed(results: Iterable[Result]) -> Iterator[tuple[_Key, Result]]:
    seen: Counter[_Key] = Counter()
    for result in results:
        if result.step is None:
            yield _Key(result.case), result
        else:
            key = _Key(result.case, result.module)
            seen[key] += 1
            yield key._replace(occurrence=seen[key]), result


def compare_results(old: Iterable[Result], new: Iterable[Result], *, same_data: bool = True) -> Diff:
    """On other data, other cases are undecided."""
    diff = Diff()
    before: dict[_Key, Before] = {}
    for key, result in _keyed(old):
        diff.old_total += 1
        failure = result if result.status.fails else None
        before[key] = Before(result.status, result.closeness, result.device_seconds, failure)
    unmatched = dict.fromkeys(before)
    ratios: dict[str, list[float]] = defaultdict(list)
    for key, result in _keyed(new):
        was = before.get(key)
        unmatched.pop(key, None)
        diff.new_total += 1
        diff.new_checked += result.status.checked
        diff.shared += was is not None
        diff.still_failing += was is not None and was.status.fails and result.status.fails
        worse = was is not None and was.failure is not None and _is_much_worse(was.failure, result)
        diff.worse += worse
        diff.lost += was is not None and _was_lost(was, result) and (same_data or result.status is not Status.UNDECIDED)
        if kind := _status_change(was and was.status, result.status) or (ChangeKind.WORSE if worse else None):
            diff.changes[kind].append(Change(result.case, was, result, worse))
        elif was and result.status is Status.PASS:
            share, seconds = result.closeness, result.device_seconds
            if share and was.closeness is not None and _much_closer(was.closeness, share):
                diff.changes[ChangeKind.CLOSER].append(Change(result.case, was, result, share))
            if seconds and was.seconds:
                ratios[result.op].append(seconds / was.seconds)
                if seconds >= SLOWER_FACTOR * was.seconds + SLOWER_MARGIN_SECONDS:
                    diff.changes[ChangeKind.SLOWER].append(Change(result.case, was, result, seconds - was.seconds))
    diff.changes[ChangeKind.ONLY_OLD] = [Change(key.case, before[key], None) for key in unmatched]
    diff.lost += sum(before[key].status.checked for key in unmatched)
    for changes in diff.changes.values():  # the journal's order depends on the workers; short lines make good examples
        changes.sort(key=lambda change: (-change.size, len(change.case), change.case))
    for op, each in sorted(ratios.items()):
        if len(each) >= MEDIAN_CASES and (median := sorted(each)[(len(each) - 1) // 2]) >= SLOWER_FACTOR:
            diff.slower_operators.append(SlowerOperator(op, median, len(each)))
    return diff


def _was_lost(old: Before, new: Result) -> bool:
    if not old.status.checked or new.status.checked:
        return False
    # A backend without a backward pass fails a grad(...) case while its forward pass is wrong, and then declines it.
    forward_only = old.failure is not None and new.backward and not old.failure.tried_backward
    return not (forward_only and new.lacks_backward)


def _is_much_worse(old: Result, new: Result) -> bool:
    """Any other way of failing counts, unless the old one was a crash or a hang, or the new one is a small error."""
    if not new.status.fails:
        return False
    if old.symptom in OF_VALUES and new.symptom in OF_VALUES:
        measured = old.error is not None and new.error is not None
        before, now = (
            each.relative_error if measured or not each.worst else each.worst.relative_error for each in (old, new)
        )
        if now > before * (GROSS_FACTOR if now >= GROSS_ERROR else WORSE_FACTOR):
            return True
        spread = (old.symptom, old.tensor) == (new.symptom, new.tensor) and now >= before
        return spread and (new.wrong or 0) >= max(WORSE_FACTOR * (old.wrong or 0), MANY_WRONG)
    if old.status is new.status is Status.ERROR:
        return gist(old.message) != gist(new.message)
    if old.status in (Status.CRASH, Status.TIMEOUT) or new.status is Status.IMPRECISE:
        return False
    return (old.status, old.symptom) != (new.status, new.symptom)


def _much_closer(old: float, new: float) -> bool:
    return new >= max(CLOSER_FACTOR * old, old + CLOSER_STEP)


def _status_change(old: Status | None, new: Status) -> ChangeKind | None:
    if old is new:
        return None
    if new.fails:
        return ChangeKind.FAILS_DIFFERENTLY if old and old.fails else ChangeKind.BROKE
    if old is None:
        return ChangeKind.ONLY_NEW
    if new is Status.PASS:
        return ChangeKind.FIXED if old.fails else ChangeKind.NOW_CHECKED
    return ChangeKind.UNCHECKED


def environment_changes(old: RunInfo, new: RunInfo) -> list[tuple[str, str, str]]:
    """The name, old value and new value of each thing that differs."""
    ours, theirs = _environment(old), _environment(new)
    rows = ((name, ours.get(name) or "none", theirs.get(name) or "none") for name in ours | theirs)
    return [row for row in rows if row[1] != row[2]]


def _environment(info: RunInfo) -> dict[str, str]:
    return {
        "backend": info.backend,
        "device": info.device,
        "simulated": "yes" if info.simulated else "no",
        "kernels file digest": info.fingerprints.get("kernels", ""),
        "opconform": info.opconform,
        **{name: str(value) for name, value in (info.versions | info.switches).items()},
        "seed": str(info.seed),
        "check": info.check,
        "allowed": ", ".join(info.allow),
        "options": shlex.join(info.rerun_options),
        "shard": "/".join(map(str, info.shard or ())),
    }
