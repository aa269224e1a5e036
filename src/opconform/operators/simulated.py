"""How the simulated device computes a family's operators, where torch's CPU kernels as they are would not be right."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from opconform.operators.invoke import Kernel


@dataclass(frozen=True)
class Simulated:
    """A family's `simulated.py` holds one, as `SIMULATED`. Operators go by their aten names."""

    #: Kernels that get dense operands, as regular expressions for their whole names.
    dense: Collection[str] = ()
    #: The same for kernels that also get halves as float32, and whose results are rounded once.
    widened: Collection[str] = ()
    #: Composite operators that run in float32 as a whole, between casts that autograd follows.
    rounded_once: Collection[str] = ()
    #: Those of them that also take float32 tensors beside a half input.
    mixed: Collection[str] = ()
    #: For a kernel that the CPU gets wrong, a function from that kernel to a right one. It gets every overload.
    mended: Mapping[str, Callable[[Kernel], Kernel]] = field(default_factory=dict)
