"""The cases of a run, in order and without repeats. They wait on disk, so memory does not grow with their number."""

from __future__ import annotations

import hashlib
import heapq
import math
import multiprocessing
import signal
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial

from opconform.cases.model import Case
from opconform.declaration.cost import format_bytes
from opconform.engine.machine import core_count, total_memory
from opconform.engine.messages import Task
from opconform.errors import CaseError, UsageError
from opconform.suites.targets import Selection, load_part, parts_of

_COLUMNS = ", ".join(Task._fields)
MOST_PROCESSES = 8


def _tasks(cases: Iterable[tuple[Case, str]], memory: float = math.inf) -> Iterator[tuple[str, Task]]:
    for case, origin in cases:
        task = Task.of(case, origin)
        if task.tensor_bytes > memory:
            raise CaseError(
                f"{origin}: the case is too large: its tensors take {format_bytes(task.tensor_bytes)}, "
                f"and this machine has {format_bytes(memory)} of memory; shrink it, or add --skip-oversized"
            )
        yield case.id, task


def _tasks_of_part(suite: str, selection: Selection, number: int) -> list[tuple[str, Task]]:
    part = parts_of(suite, selection)[number]
    return list(_tasks(each for each in load_part(suite, part) if each[0] in selection))


def _leave_signals_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Plan:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file
        self._db.execute(f"CREATE TABLE cases (id TEXT UNIQUE, {_COLUMNS})")
        self._digest = hashlib.sha256()

    def add(self, cases: Iterable[tuple[Case, str]], *, refuse_oversized: bool = False) -> None:
        """`refuse_oversized` makes it an error for a case's tensors alone to exceed this machine's memory."""
        self._insert(_tasks(cases, total_memory() if refuse_oversized else math.inf))

    def add_suite(self, suite: str, selection: Selection) -> None:
        """A generated one, whose parts are made on all cores."""
        parts = len(parts_of(suite, selection))
        processes = min(core_count(), parts or 1, MOST_PROCESSES)
        with multiprocessing.get_context("fork").Pool(processes, _leave_signals_to_the_parent) as pool:
            for tasks in pool.imap(partial(_tasks_of_part, suite, selection), range(parts)):
                self._insert(tasks)

    def _insert(self, tasks: Iterable[tuple[str, Task]]) -> None:
        def rows() -> Iterator[tuple[object, ...]]:
            for name, task in tasks:
                self._digest.update(name.encode(errors="replace") + b"\n")
                yield name, *task

        try:
            self._db.executemany(f"INSERT OR IGNORE INTO cases VALUES (?{', ?' * len(Task._fields)})", rows())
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

    def ids(self) -> Iterator[str]:
        return (row[0] for row in self._db.execute("SELECT id FROM cases ORDER BY rowid"))

    def drop_larger(self, elements: int) -> int:
        """Returns how many cases had a larger tensor."""
        return self._db.execute("DELETE FROM cases WHERE elements > ?", (min(elements, 2**63 - 1),)).rowcount

    def fewest_elements(self) -> int:
        return self._db.execute("SELECT min(elements) FROM cases").fetchone()[0]

    def count_by_operator(self) -> Counter[str]:
        return Counter(dict(self._db.execute("SELECT op, count(*) FROM cases GROUP BY op")))

    def tasks(self, *, interleaved: bool = False) -> Iterator[Task]:
        """Large cases come last, when no small ones compete with them for the cores.

        `interleaved` takes the operators in turns, so that a run which is cut short has met them all.
        """
        turns = "ORDER BY row_number() OVER (PARTITION BY op ORDER BY rowid), rowid" if interleaved else ""
        for which in (f"NOT large {turns}", "large ORDER BY tensor_bytes, rowid"):
            yield from self._tasks_where(which)

    def scattered_tasks(self, ops: Collection[str]) -> Iterator[Task]:
        """Of these operators, in an order whose every beginning is spread evenly over each one's cases."""
        golden_ratio = "rowid * 2654435769 % 4294967296"
        return self._tasks_where(f"op IN ({', '.join('?' * len(ops))}) ORDER BY large, {golden_ratio}", *ops)

    def _tasks_where(self, condition: str, *values: object) -> Iterator[Task]:
        return map(Task._make, self._db.execute(f"SELECT {_COLUMNS} FROM cases WHERE {condition}", values))
