"""What the Python API and its pool server tell each other."""

from __future__ import annotations

from typing import NamedTuple

from opconform.engine.messages import Task
from opconform.engine.settings import CheckSettings
from opconform.results.model import Result


class CheckRequest(NamedTuple):
    backend: str
    settings: CheckSettings
    #: Of the user's files, so that an edit opens the backend again.
    fingerprints: tuple[str, ...]
    tasks: list[Task]
    #: The caller's working directory and `sys.path`.
    folder: str
    path: list[str]


class CheckAnswer(NamedTuple):
    results: list[Result]
    simulated: bool
