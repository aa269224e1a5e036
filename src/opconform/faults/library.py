"""The self-test's library: the faults and the alternatives that the families in `opconform.operators` hold."""

from __future__ import annotations

from opconform.errors import UsageError, suggest
from opconform.operators.families import import_from_families
from opconform.operators.invocation import Invocation, as_kernel, tagged
from opconform.operators.invoke import Kernel
from opconform.operators.variants import VARIANTS, Variant

# Saved repro scripts import `get_variant` and `tagged` from here.
__all__ = ["alternatives", "correct_kernel", "faults", "get_variant", "tagged"]


def faults() -> list[Variant]:
    import_from_families("faults")
    return [variant for _, variant in sorted(VARIANTS.items()) if variant.is_fault]


def alternatives() -> list[Variant]:
    import_from_families("alternatives")
    return [variant for _, variant in sorted(VARIANTS.items()) if not variant.is_fault]


def get_variant(name: str) -> Variant:
    known = {variant.name: variant for variant in (*faults(), *alternatives())}
    key = name.lower().replace("_", "-")
    if key not in known:
        advice = suggest(key, known)
        advice = advice if advice.startswith("did") else "`opconform selftest --list` names them all"
        raise UsageError(f"the library has no kernel named {name!r}; {advice}")
    return known[key]


def correct_kernel(op: str) -> Kernel:
    """What every fault of `op` becomes once it is fixed."""
    return as_kernel(op, Invocation.correct, {})
