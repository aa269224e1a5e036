"""The decorators that register the self-test's kernels: faults, which are wrong, and alternatives, which are right."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opconform.declaration.registry import select_operators
from opconform.operators.invocation import Implementation, as_kernel
from opconform.operators.invoke import Kernel


@dataclass(frozen=True)
class Variant:
    """A kernel of the library. An alternative is correct; a fault is wrong on its `witness` case at least."""

    name: str
    summary: str
    ops: tuple[str, ...]
    implementation: Implementation
    kind: str = "alternative"
    witness: str | None = None
    source: str | None = None

    @property
    def is_fault(self) -> bool:
        return self.witness is not None

    def kernels(self) -> dict[str, Kernel]:
        """Functions with torch.nn.functional's signatures, sharing a fresh memory."""
        memory: dict[Any, Any] = {}
        return {op: as_kernel(op, self.implementation, memory) for op in self.ops}


#: The variants of the modules imported so far. `opconform.faults.library` imports them all.
VARIANTS: dict[str, Variant] = {}


def _register(ops: tuple[str, ...], **details: Any) -> Callable[[Implementation], Implementation]:
    def register(function: Implementation) -> Implementation:
        name = function.__name__.replace("_", "-")
        if name in VARIANTS:
            raise ValueError(f"two kernels of the library are named {name}")
        summary = " ".join((function.__doc__ or "").split("\n\n")[0].split())
        VARIANTS[name] = Variant(name, summary, tuple(sorted(select_operators(ops))), function, **details)
        return function

    return register


def fault(*ops: str, kind: str, witness: str, source: str | None = None) -> Callable[[Implementation], Implementation]:
    """Registers a faulty kernel for `ops` (names or globs). Its docstring says what is wrong.

    `witness` is a case line that shows the fault, and `source` is the public report that it is modelled on. The trigger
    follows that report. Where the report gives no cause, the wrong values are a guess, and no fault was run on the
    backend concerned. The faults and their kinds are model-labelled.
    """
    return _register(ops, kind=kind, witness=witness, source=source)


def alternative(*ops: str) -> Callable[[Implementation], Implementation]:
    """Registers a correct kernel for `ops` that takes another way than torch's."""
    return _register(ops)
