"""Dtype variables. Tensors that name one variable have one dtype."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from opconform.cases.vocabulary import HALVES


@dataclass(frozen=True)
class Dtypes:
    """The dtypes that a variable takes. A plain tuple of them means `Dtypes(that)`."""

    #: Those that `standard` tries throughout.
    usual: Sequence[str]
    #: Those that the CPU has and accelerators do not, which only `full` tries.
    rare: Sequence[str] = ()
    #: Those that a kernel may refuse with any error about them, which makes the case `unsupported`.
    optional: Sequence[str] = ()

    @property
    def all(self) -> tuple[str, ...]:
        return (*self.usual, *self.rare, *self.optional)


@dataclass(frozen=True)
class SameAs:
    """It follows another variable. Beside a half it may be `or_for_halves` instead, which a kernel may refuse."""

    variable: str
    or_for_halves: str | None = None

    def choices(self, leader: str) -> tuple[str, ...]:
        return (leader, self.or_for_halves) if self.or_for_halves and leader in HALVES else (leader,)
