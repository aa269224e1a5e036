"""The cases of a run, in order and without repeats. They wait on disk, so memory does not grow with their number."""

from __future__ import annotations

import hashlib
import heapq
import itertools
import math
import multiprocessing
import signal
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from opconform.cases.model import Case
from opconform.declaration.cost import format_bytes
from opconform.declaration.registry import BUILT_IN, is_built_in
from opconform.engine.machine import core_count, total_memory
from opconform.engine.messages import Task
from opconform.errors import CaseError, UsageError
from opconform.runs.progress import Meter
from opconform.runs.suite_cache import cached
from opconform.suites.order import best_first
from opconform.suites.targets import Selection, load_operator, operators_in

_COLUMNS = ", ".join(Task._fields)
_AS_PLACED = "target, place, rowid"
MOST_PROCESSES = 8


class _Entry(NamedTuple):
    id: str
    #: Within its target, cases run by this number, and then in the order in which they were added.
    place: float
    task: Task


def _entries(cases: Iterable[tuple[Case, str]], memory: float) -> Iterator[_Entry]:
    for case, origin in cases:
        task = Task.of(case, origin)
        if task.tensor_bytes > memory:
            raise CaseError(
                f"{origin}: the case is too large: its tensors take {format_bytes(task.tensor_bytes)}, "
                f"and this machine has {format_bytes(memory)} of memory; shrink it, or add --skip-oversized"
            )
        yield _Entry(case.id, 0, task)


def _ordered(suite: str, op: str) -> list[_Entry]:
    """Those of `smoke` get negative places, one of each operator in turn. The others go by the share that has run."""
    origins, in_smoke = load_operator(suite, op)
    cases, tasks = list(origins), list(itertools.starmap(Task.of, origins.items()))
    order = best_first(cases, [task.work for task in tasks], in_smoke)
    return [
        _Entry(cases[at].id, -1 / (turn + 1) if turn < in_smoke else turn / len(order), tasks[at])
        for turn, at in enumerate(order)
    ]


def _entries_of_operator(suite: str, selection: Selection, op: str) -> list[_Entry]:
    make, is_ours = partial(_ordered, suite, op), all(map(is_built_in, (op, *BUILT_IN)))
    entries = cached(f"{suite}-{op}", make) if is_ours else make()
    return entries if selection.dtypes is None else [each for each in entries if each.task.case() in selection]


def _leave_signals_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Plan:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file
        self._db.execute(f"CREATE TABLE cases (id TEXT UNIQUE, target, place, {_COLUMNS})")
        self._db.execute("CREATE INDEX running_order ON cases (target, place)")
        self._targets, self._is_interleaved = 0, True
        self._digest = hashlib.sha256()

    def add(self, cases: Iterable[tuple[Case, str]], *, refuse_oversized: bool = False) -> None:
        """`refuse_oversized` makes it an error for a case's tensors alone to exceed this machine's memory."""
        self._insert(_entries(cases, total_memory() if refuse_oversized else math.inf))
        self._is_interleaved = False

    def add_suite(self, suite: str, selection: Selection) -> None:
        """A generated one, best cases first. Its operators are shared among all cores."""
        ops = operators_in(selection)
        processes = min(core_count(), len(ops) or 1, MOST_PROCESSES)

        def with_progress(operators: Iterable[list[_Entry]]) -> Iterator[_Entry]:
            for done, entries in enumerate(operators, 1):
                meter.show(done, f"{done} of {len(ops)} operators; later runs reuse them")
                yield from entries

        with (
            multiprocessing.get_context("fork").Pool(processes, _leave_signals_to_the_parent) as pool,
            Meter("making the cases", len(ops)) as meter,
        ):
            self._insert(with_progress(pool.imap(partial(_entries_of_operator, suite, selection), ops)))

    def _insert(self, entries: Iterable[_Entry]) -> None:
        self._targets += 1

        def rows() -> Iterator[tuple[object, ...]]:
            for name, place, task in entries:
                self._digest.update(name.encode(errors="replace") + b"\n")
                yield name, self._targets, place, *task

        try:
            self._db.executemany(f"INSERT OR IGNORE INTO cases VALUES (?, ?, ?{', ?' * len(Task._fields)})", rows())
        except sqlite3.OperationalError as error:
            raise UsageError(f"cannot keep the list of cases in the temporary folder: {error}") from None

    @property
    def fingerprint(self) -> str:
        """Of all the cases that were added, whatever was dropped since."""
        return self._digest.hexdigest()[:16]

    def __len__(self) -> int:
        return self._db.execute("SELECT count(*) FROM cases").fetchone()[0]

    def keep_shard(self, number: int, count: int) -> None:
        """Deals the cases out, the costliest first, each to the shard with the least work so far."""
        loads = [(0, shard) for shard in range(1, count + 1)]
        self._db.execute("CREATE TABLE others (row)")

        def others() -> Iterator[tuple[int]]:
            for row, work in self._db.execute("SELECT rowid, work FROM cases ORDER BY work DESC, rowid"):
                load, shard = loads[0]
                heapq.heapreplace(loads, (load + work, shard))
                if shard != number:
                    yield (row,)

        self._db.executemany("INSERT INTO others VALUES (?)", others())
        self._db.execute("DELETE FROM cases WHERE rowid IN (SELECT row FROM others)")

    def drop(self, ids: Iterable[str]) -> None:
        self._db.executemany("DELETE FROM cases WHERE id = ?", ((each,) for each in ids))

    def ids(self, *, as_they_run: bool = False) -> Iterator[str]:
        for which in self._running_order() if as_they_run else [f"true ORDER BY {_AS_PLACED}"]:
            yield from (row[0] for row in self._db.execute(f"SELECT id FROM cases WHERE {which}"))

    def drop_larger(self, elements: int) -> int:
        """Returns how many cases had a larger tensor."""
        return self._db.execute("DELETE FROM cases WHERE elements > ?", (min(elements, 2**63 - 1),)).rowcount

    def fewest_elements(self) -> int:
        return self._db.execute("SELECT min(elements) FROM cases").fetchone()[0]

    def count_by_operator(self) -> Counter[str]:
        return Counter(dict(self._db.execute("SELECT op, count(*) FROM cases GROUP BY op")))

    def tasks(self, *, interleaved: bool = False) -> Iterator[Task]:
        """`interleaved` takes the operators in turns, so that a run which is cut short has met them all."""
        for which in self._running_order(interleaved):
            yield from self._tasks_where(which)

    def _running_order(self, interleaved: bool = False) -> list[str]:
        """Large cases come last, when no small ones compete with them for the cores. Those of `smoke` do not wait."""
        order, waits = _AS_PLACED, "large AND place >= 0"
        if interleaved and not self._is_interleaved:
            order = f"row_number() OVER (PARTITION BY op ORDER BY {order}), {order}"
        return [f"NOT ({waits}) ORDER BY {order}", f"{waits} ORDER BY tensor_bytes, rowid"]

    def scattered_tasks(self, ops: Collection[str]) -> Iterator[Task]:
        """Of these operators, in an order whose every beginning is spread evenly over each one's cases."""
        golden_ratio = "rowid * 2654435769 % 4294967296"
        return self._tasks_where(f"op IN ({', '.join('?' * len(ops))}) ORDER BY large, {golden_ratio}", *ops)

    def _tasks_where(self, condition: str, *values: object) -> Iterator[Task]:
        return map(Task._make, self._db.execute(f"SELECT {_COLUMNS} FROM cases WHERE {condition}", values))
