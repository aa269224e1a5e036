"""Starts the watching inside a program, and reports what escaped it."""

from __future__ import annotations

import atexit
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from opconform.intercept.places import Places
from opconform.intercept.program_watcher import ProgramWatcher
from opconform.watching.messages import NotJudged
from opconform.watching.recorder import Recorder
from opconform.watching.selection import Wanted

COMPILED = "the regions that torch.compile compiled; with TORCHDYNAMO_DISABLE=1 their calls run eagerly and are judged"


def watch_this_process(options: dict[str, Any]) -> None:
    """Until it exits."""
    connection, places, wanted = Connection(options["descriptor"]), Places(), Wanted(**options["wanted"])
    recorder = Recorder(connection, Path(options["spool"]), wanted, places, keeps_results=options["keeps_results"])
    watcher, stack, last_told = ProgramWatcher(recorder, places), ExitStack(), NotJudged([], [])

    def news() -> NotJudged | None:
        nonlocal last_told
        others = [*watcher.missed.copy(), *sorted(watcher.unwatched.copy()), *[COMPILED] * _has_compiled()]
        earlier, last_told = last_told, NotJudged(list(watcher.uncovered.copy()), others)
        return None if last_told == earlier else last_told

    def finish() -> None:
        if watcher.is_active():
            recorder.send(None)
            stack.close()

    recorder.news = news
    stack.enter_context(recorder.steps.following_optimisers())
    stack.enter_context(watcher.everywhere())
    atexit.register(finish)


def _has_compiled() -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("stats", {}).get("unique_graphs"))
