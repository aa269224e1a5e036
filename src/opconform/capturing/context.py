"""`opconform.capture`."""

from __future__ import annotations

import os
import textwrap
from contextlib import ExitStack

import torch

from opconform.capturing.ledger import Ledger, Line
from opconform.capturing.output import CaseFile, comment
from opconform.custom.files import REGISTERED_IN
from opconform.errors import UsageError
from opconform.intercept.places import Places
from opconform.intercept.program_watcher import PROCESSES, ProgramWatcher
from opconform.language.files import ALSO_IN, NOT_COVERED
from opconform.reports.text import plural, printable

WIDTH = 116


class capture:
    """Writes each distinct call of opconform's operators inside the `with` block to `path`, however the block ends.

    `save_tensors` keeps the real tensors of that many calls of each line (True is 1), in a folder beside the file.
    `force` allows replacing a file that capture did not write. With no `path`, read `cases` or `lines` instead.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, save_tensors: int = 0, force: bool = False
    ) -> None:
        if save_tensors < 0 or (save_tensors and path is None):
            raise UsageError("save_tensors takes a count from 0, and needs a path to save beside")
        self._file = file = None if path is None else CaseFile(path, force=force)
        self._ledger = Ledger(file.append, file.tensors, save_tensors) if file else Ledger()
        self._watcher = ProgramWatcher(self._ledger, Places())
        self._stack = ExitStack()
        self._kept_earlier = False

    def __enter__(self) -> capture:
        self._stack.enter_context(self._watcher.everywhere())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stack.close()
        self.write(failed=kind is not None)

    @property
    def cases(self) -> list[str]:
        return [line.case for line in self._ledger.lines() if line.runs]

    @property
    def lines(self) -> list[str]:
        """The cases, each with its comment."""
        return list(map(_with_comment, self._ledger.lines()))

    @property
    def uncovered(self) -> dict[str, int]:
        """The operators that ran and that opconform does not check, with their counts, the commonest first."""
        return dict(self._watcher.uncovered.copy().most_common())

    def write(self, *, failed: bool = False) -> None:
        """A program that failed before its first case leaves an earlier capture as it is."""
        if self._file is not None:
            self._kept_earlier = failed and not self._file.begun and self._file.path.exists()
            if not self._kept_earlier:
                notes = [f"torch {torch.__version__}", *self._notes()]
                lines = (text for line in self._ledger.lines() for text in (_with_comment(line), *_more_places(line)))
                self._file.finish([*map(comment, notes), "", *lines])

    def summary(self) -> str:
        cases = self.cases
        first = f"Captured {plural(len(cases), 'case')}"
        if self._file is not None:
            first += f"; kept the earlier {self._file.label}" if self._kept_earlier else f" in {self._file.label}"
        first += "." if cases else ". No call of opconform's operators was recorded."
        return printable("\n".join([first, *self._notes()]))

    def _notes(self) -> list[str]:
        # A NUL in place of the space keeps each name on the same line as its count.
        listed = ", ".join(f"{name}\0({count:,})" for name, count in self.uncovered.items())
        notes = textwrap.wrap(f"{NOT_COVERED} {listed}", WIDTH) if listed else []
        missed = [
            f"Not recorded, {plural(count, 'call')} of {why}" for why, count in self._watcher.missed.copy().items()
        ]
        advice = {PROCESSES: "; use opconform.capture() inside them"}
        missed += [f"Not recorded: {what}{advice.get(what, '')}" for what in sorted(self._watcher.unwatched.copy())]
        if unseen := sorted(REGISTERED_IN.keys() - self._ledger.operators()):
            missed.append(f"No case for the registered {', '.join(unseen)}: only torch calls of that name are seen.")
        if own := sorted(REGISTERED_IN.keys() & self._ledger.operators()):
            missed.append(f"To replay, give --operators the file that registers {', '.join(own)}.")
        return [*(note.replace("\0", " ") for note in notes), *missed]


def _with_comment(line: Line) -> str:
    return f"{'' if line.runs else '# '}{line.case}  {comment(line.comment)}"


def _more_places(line: Line) -> list[str]:
    return [comment(f"{ALSO_IN} {', '.join(line.more_places)}")] if line.more_places else []
