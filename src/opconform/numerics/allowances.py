"""Lower precisions that a user or a backend declares. No torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from opconform.declaration.registry import select_operators
from opconform.errors import UsageError, suggest

TF32 = "tf32"
HALF_ACCUMULATE = "half-accumulate"
HALF_COMPUTE = "half-compute"
MEANINGS = {
    TF32: "TF32 or HF32 arithmetic",
    HALF_ACCUMULATE: "intermediate values kept in half precision",
    HALF_COMPUTE: "float32 computed in float16",
}
KINDS = tuple(MEANINGS)


@dataclass(frozen=True)
class Allowances:
    """Pairs of a kind and an operator's name, or None for every operator."""

    entries: frozenset[tuple[str, str | None]] = frozenset()

    @classmethod
    def parse(cls, texts: Iterable[str]) -> Allowances:
        """From `KIND[:OP]` texts, where OP is an operator, a family or a glob."""
        entries: set[tuple[str, str | None]] = set()
        for text in texts:
            kind, _, pattern = text.strip().lower().partition(":")
            kind = TF32 if kind == "hf32" else kind
            if kind not in KINDS:
                raise UsageError(f"--allow: unknown precision {kind!r}; {suggest(kind, KINDS)}")
            entries.update((kind, op) for op in (select_operators([pattern]) if pattern else [None]))
        return cls(frozenset(entries))

    def for_operator(self, op: str) -> frozenset[str]:
        return frozenset(kind for kind, only in self.entries if only in (None, op))

    def texts(self) -> list[str]:
        return sorted(kind if op is None else f"{kind}:{op}" for kind, op in self.entries)

    def __or__(self, other: Allowances) -> Allowances:
        return Allowances(self.entries | other.entries)
