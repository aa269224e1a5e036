"""The operators by name and by family."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase

from opconform.errors import CaseError, UsageError, suggest
from opconform.specs import conv, grid, norm, pad, pool, resize, shuffle
from opconform.specs.base import Spec

SPECS: dict[str, Spec] = {
    spec.name: spec for module in (conv, pool, pad, norm, resize, grid, shuffle) for spec in module.SPECS
}

#: Users add their own operators to SPECS.
BUILT_IN = frozenset(SPECS)
FAMILY_SPELLINGS = {"convolution": "conv", "pooling": "pool", "padding": "pad", "normalization": "norm"}


def get_spec(name: str) -> Spec:
    if name not in SPECS:
        raise CaseError(f"unknown operator {name!r}; {suggest(name, SPECS)}")
    return SPECS[name]


def select_operators(patterns: Iterable[str]) -> set[str]:
    """The operators that these names, globs and families mean. `pad` is the operator; `padding` is its family."""
    selected: set[str] = set()
    for pattern in (part.strip() for text in patterns for part in text.split(",")):
        family = FAMILY_SPELLINGS.get(pattern.lower(), pattern.lower())
        matches = {name for name in SPECS if fnmatchcase(name.lower(), pattern.lower())}
        matches = matches or {name for name, spec in SPECS.items() if spec.family == family}
        if not matches:
            known = [*SPECS, *sorted({spec.family for spec in SPECS.values()})]
            raise UsageError(f"no operator or family matches {pattern!r}; {suggest(pattern, known)}")
        selected |= matches
    return selected
