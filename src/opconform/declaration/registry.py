"""The operators by name and by family. Each folder of `opconform.operators` is a family, with a `spec.py`."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from opconform.declaration.operator import Operator
from opconform.errors import CaseError, UsageError, suggest

FAMILIES_FOLDER = Path(__file__).parent.parent / "operators"
FAMILIES = tuple(sorted(spec.parent.name for spec in FAMILIES_FOLDER.glob("*/spec.py")))
FAMILY_SPELLINGS = {"convolution": "conv", "pooling": "pool", "padding": "pad", "normalization": "norm"}


def _built_in() -> dict[str, Operator]:
    found = {}
    for family in FAMILIES:
        for operator in importlib.import_module(f"opconform.operators.{family}.spec").OPERATORS:
            for each in (operator, operator.in_place()) if operator.has_in_place else (operator,):
                each.family, found[each.name] = family, each
    return found


BUILT_IN = _built_in()
#: Users add their own operators here, perhaps in the place of built-in ones.
OPERATORS = dict(BUILT_IN)


def is_built_in(name: str) -> bool:
    return name in BUILT_IN and OPERATORS[name] is BUILT_IN[name]


@contextmanager
def built_in_meanings() -> Iterator[None]:
    """For reading the project's own case files, which mean the built-in operators whatever a user has registered."""
    replaced = {name: OPERATORS[name] for name in BUILT_IN}
    OPERATORS.update(BUILT_IN)
    try:
        yield
    finally:
        OPERATORS.update(replaced)


def get_operator(name: str) -> Operator:
    if name not in OPERATORS:
        raise CaseError(f"unknown operator {name!r}; {_advice(name)}")
    return OPERATORS[name]


def _advice(name: str) -> str:
    if name.endswith("_") and name[:-1] in OPERATORS:
        return f"{name[:-1]} has no form that works in place"
    return suggest(name, OPERATORS)


def select_operators(patterns: Iterable[str]) -> set[str]:
    """The operators that these names, globs and families mean. `pad` is the operator; `padding` is its family.

    An operator brings its twin that works in place.
    """
    selected: set[str] = set()
    for pattern in (part.strip() for text in patterns for part in text.split(",")):
        family = FAMILY_SPELLINGS.get(pattern.lower(), pattern.lower())
        matches = {name for name in OPERATORS if fnmatchcase(name.lower(), pattern.lower())}
        matches |= {name for name, each in OPERATORS.items() if each.original and each.original.name in matches}
        matches = matches or {name for name, operator in OPERATORS.items() if operator.family == family}
        if not matches:
            known = [*OPERATORS, *sorted({operator.family for operator in OPERATORS.values()})]
            raise UsageError(f"no operator or family matches {pattern!r}; {suggest(pattern, known)}")
        selected |= matches
    return selected
