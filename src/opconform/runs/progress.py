"""Progress on standard error: a bar in a terminal, and an occasional line in a log."""

from __future__ import annotations

import time

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from opconform.reports.terminal import make_console

BAR_INTERVAL, LOG_INTERVAL = 0.1, 15.0


class Meter:
    def __init__(self, label: str, total: float) -> None:
        self._label, self._total = label, total
        self._console = make_console(stderr=True)
        self._interval = BAR_INTERVAL if self._console.is_terminal else LOG_INTERVAL
        self._shown = time.monotonic()
        columns = (TextColumn(label), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, TimeElapsedColumn(), console=self._console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Meter:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def is_due(self) -> bool:
        return time.monotonic() - self._shown >= self._interval

    def show(self, done: float, detail: str) -> None:
        if not self.is_due():
            return
        self._shown = time.monotonic()
        self._bar.update(self._task, completed=done, description=detail)
        if not self._console.is_terminal:
            self._console.print(f"{self._label} {min(done / max(self._total, 1), 1):.0%}: {detail}")
