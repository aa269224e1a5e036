"""Which of a program's calls the user wants judged. No torch."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from opconform.errors import UsageError

FIRST_CALLS = 3
_STEPS = re.compile(r"(\d{1,12})(?:\s*(-|:|\.\.)\s*(\d{1,12})?)?")


@dataclass(frozen=True)
class Wanted:
    #: How many calls of each layer. None is all of them.
    calls: int | None = FIRST_CALLS
    first_step: int = 1
    last_step: int = sys.maxsize
    #: Globs for the paths of layers.
    modules: list[str] = field(default_factory=list)
    ops: list[str] | None = None

    @classmethod
    def parse(cls, calls: str | None, steps: str | None, modules: list[str], ops: list[str] | None) -> Wanted:
        first, last = (1, sys.maxsize) if steps is None else _parse_steps(steps)
        globs = [glob.strip() for text in modules for glob in text.split(",") if glob.strip()]
        if modules and not globs:
            raise UsageError("--modules takes a layer's path or a glob, such as encoder.layers.0 or '*.norm'")
        if calls is None:
            return cls(FIRST_CALLS if steps is None else None, first, last, globs, ops)
        if not re.fullmatch(r"all|0*[1-9]\d{0,11}", calls := calls.strip().lower()):
            raise UsageError(f"--calls takes a number from 1, or all; not {calls!r}")
        return cls(None if calls == "all" else int(calls), first, last, globs, ops)

    def has_module(self, path: str, model: str) -> bool:
        """A layer brings the layers inside it."""
        parts = path.split(".")
        names = [model, f"{model}.{path}", *(".".join(parts[:length]) for length in range(1, len(parts) + 1))]
        return any(fnmatchcase(name, glob) or name == glob for name in names for glob in self.modules)


def _parse_steps(text: str) -> tuple[int, int]:
    match = _STEPS.fullmatch(text.strip())
    if match:
        first = int(match[1])
        last = int(match[3]) if match[3] else sys.maxsize if match[2] else first
        if 1 <= first <= last:
            return first, last
    raise UsageError(f"--steps takes a step or a range, counted from 1, such as 5, 100-102 or 100-; not {text!r}")
