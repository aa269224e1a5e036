"""Results that a caller still holds. A kernel that hands out the same buffer twice spoils them."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from opconform.backends.base import Backend
from opconform.cases.names import result_label
from opconform.engine.verdict import wrong
from opconform.results.model import Result, Symptom
from opconform.tensors.raw import Extent, overlap, same_bits

#: How many tensors are held at once, which is the longest ring of buffers that shows.
HELD = 32


class _Held(NamedTuple):
    source: str
    name: str
    #: While it lives, no correct allocator gives its memory away.
    tensor: Tensor
    extent: Extent
    values: Tensor


def fetch_plain(backend: Backend, tensor: Tensor) -> Tensor:
    """Its values on the CPU, with no subclass and no sign still to be applied."""
    values = backend.fetch(tensor.clone() if tensor._is_zerotensor() else tensor)  # autograd's zeros have no memory
    return values if type(values) is Tensor and not values.is_neg() else values.as_subclass(Tensor).resolve_neg()


class KeptResults:
    def __init__(self, backend: Backend, limit: int = HELD) -> None:
        self._backend = backend
        self._held: deque[_Held] = deque(maxlen=limit)

    def keep(self, source: str, name: str, tensor: Tensor, values: Tensor, inputs: Collection[Extent | None]) -> None:
        """`values` is a copy of its own. A gradient may be a view of the incoming one, and is then not held."""
        extent = Extent.of(tensor)  # with no address, a view cannot be told from a copy
        if extent is not None and not any(overlap(extent, each) for each in inputs):
            self._held.append(_Held(source, name, tensor, extent, values))

    def damage(self, results: Collection[Tensor]) -> Result | None:
        """What the run that gave `results` did to the held ones."""
        extents = list(map(Extent.of, results)) if self._held else []
        for age, held in enumerate(reversed(self._held)):
            reused = any(overlap(held.extent, each) for each in extents)
            # Addresses show the reuse of any of them. Only the latest are worth fetching again.
            if reused or (
                age < 2 * len(extents) and not same_bits(fetch_plain(self._backend, held.tensor), held.values)
            ):
                how = " by returning the same memory" if reused else ""
                reason = f"it overwrote the {result_label(held.name)} of {held.source}{how}"
                return wrong(Symptom.OVERWRITTEN, reason, held.name)
        return None
