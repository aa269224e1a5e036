"""Turns the command line's targets and filters into cases."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path

from opconform.cases.model import Case
from opconform.cases.vocabulary import DTYPE_SPELLINGS, DTYPES, FLOATS, FP8, HALVES, INTEGERS
from opconform.declaration.registry import (
    FAMILIES_FOLDER,
    OPERATORS,
    built_in_meanings,
    is_built_in,
    select_operators,
)
from opconform.errors import CaseError, UsageError, suggest
from opconform.language import parse_line, read_cases
from opconform.language.files import read_modules, read_uncovered
from opconform.suites.generate import generate

SUITES = ("smoke", "standard", "full", "huge", "models", "torch-npu")
DEFAULT_SUITE, SMOKE = "standard", "smoke"
#: The generated suites, each with the files in the families' folders that complete it.
GENERATED = {
    "smoke": (),
    "standard": ("edges.cases", "rejects.cases", "layers.cases"),
    "full": ("edges.cases", "rejects.cases", "layers.cases", "long-axes.cases"),
}
DATA = Path(__file__).parent / "data"
DTYPE_FAMILIES = {"floats": FLOATS, "floating": FLOATS, "halves": HALVES, "fp8": FP8, "ints": INTEGERS}
DTYPE_FAMILIES |= {"integer": INTEGERS, "integers": INTEGERS}


@dataclass(frozen=True)
class Selection:
    """`--op` and `--dtype`. None selects all."""

    ops: frozenset[str] | None = None
    dtypes: frozenset[str] | None = None

    @classmethod
    def parse(cls, ops: Sequence[str] | None, dtypes: Sequence[str] | None) -> Selection:
        return cls(
            frozenset(select_operators(ops)) if ops else None, frozenset(select_dtypes(dtypes)) if dtypes else None
        )

    def __contains__(self, case: Case) -> bool:
        return any(
            (self.ops is None or call.op in self.ops) and (self.dtypes is None or call.dtype in self.dtypes)
            for call in case.calls
        )


def select_dtypes(patterns: Iterable[str]) -> set[str]:
    selected: set[str] = set()
    for pattern in (part.strip().lower().removeprefix("torch.") for text in patterns for part in text.split(",")):
        canonical = {name for name in DTYPES if fnmatchcase(name, pattern)}
        spelled = {name for spelling, name in DTYPE_SPELLINGS.items() if fnmatchcase(spelling, pattern)}
        matches = DTYPE_FAMILIES.get(pattern) or canonical or spelled
        if not matches:
            raise UsageError(f"no dtype matches {pattern!r}; {suggest(pattern, [*DTYPE_SPELLINGS, *DTYPE_FAMILIES])}")
        selected.update(matches)
    return selected


def load_target(target: str, selection: Selection) -> Iterator[tuple[Case, str]]:
    """The selected cases of a suite, a file or a line, each with its origin."""
    return ((case, origin) for case, origin in _load(target, selection) if case in selection)


def uncovered_by(targets: Iterable[str]) -> list[str]:
    """The operators that captured files among the targets say that they leave out."""
    return list(dict.fromkeys(name for file in _files_among(targets) for name in read_uncovered(file)))


def modules_in(targets: Iterable[str]) -> dict[str, list[str]]:
    """By the origin of a case in a captured file: the layers that made its call."""
    return {origin: layers for file in _files_among(targets) for origin, layers in read_modules(file).items() if layers}


def _files_among(targets: Iterable[str]) -> list[Path]:
    paths = [Path(target) for target in targets if target not in SUITES and os.path.exists(target)]
    files = [file for path in paths for file in (sorted(path.rglob("*.cases")) if path.is_dir() else [path])]
    return [file for file in files if file.is_file()]


def operators_in(selection: Selection) -> list[str]:
    return [op for op in OPERATORS if selection.ops is None or op in selection.ops]


def load_operator(suite: str, op: str) -> tuple[dict[Case, str], int]:
    """One operator's cases in a generated suite, with their origins, and how many of the first are those of `smoke`."""
    cases = dict.fromkeys(generate(SMOKE, [op]), suite)
    in_smoke = len(cases)
    if suite != SMOKE:
        cases |= dict.fromkeys(generate(suite, [op]), suite)
    for name in GENERATED[suite] if is_built_in(op) else ():
        for case, origin in _family_file(suite, f"{OPERATORS[op].family}/{name}"):
            if case.last.op == op and all(is_built_in(call.op) for call in case.calls):
                cases.setdefault(case, origin)
    return cases, in_smoke


@lru_cache(maxsize=8)  # a family's operators follow each other
def _family_file(suite: str, name: str) -> list[tuple[Case, str]]:
    path = FAMILIES_FOLDER / name
    with built_in_meanings():
        return list(read_cases(path, f"{suite}/{name}")) if path.exists() else []


def _read_our_own(path: Path, label: str) -> list[tuple[Case, str]]:
    """Without the cases of operators whose names a user has taken."""
    with built_in_meanings():
        cases = list(read_cases(path, label))
    return [(case, origin) for case, origin in cases if all(is_built_in(call.op) for call in case.calls)]


def _load(target: str, selection: Selection) -> Iterator[tuple[Case, str]]:
    if target in GENERATED:
        for op in operators_in(selection):
            yield from load_operator(target, op)[0].items()
    elif target in SUITES:
        yield from _read_our_own(DATA / f"{target}.cases", target)
    elif os.path.isdir(target):
        files = sorted(Path(target).rglob("*.cases"))
        if not files:
            raise UsageError(f"the folder {target} holds no .cases file")
        for file in files:
            yield from read_cases(file)
    elif os.path.exists(target) or target.endswith(".cases"):
        yield from read_cases(Path(target))
    elif "(" in target:
        try:
            yield from ((case, "<command line>:1") for case in parse_line(target))
        except CaseError as error:
            raise CaseError(f"<command line>:1: {error}") from None
    else:
        raise UsageError(f"{target!r} is not a suite, a file or a case line; {suggest(target, SUITES)}")
