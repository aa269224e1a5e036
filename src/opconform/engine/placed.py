"""An input on the device, and the check that a kernel left it alone."""

from __future__ import annotations

from torch import Tensor

from opconform.backends.base import Backend, Unsupported
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.engine.verdict import wrong
from opconform.results.model import Result, Symptom
from opconform.tensors.buffers import HostTensor, checksum
from opconform.tensors.raw import Extent, same_bits

#: Elements fetched at a time, to compare a large buffer.
FETCH = 2**24


class Placed:
    """The buffer is moved and the view is built on the device, because `.to(device)` would make a view dense."""

    def __init__(
        self, backend: Backend, host: HostTensor, *, large: bool, written: bool = False, reuse: Placed | None = None
    ) -> None:
        """A tensor that is `written` may change, but not the poison between and around its elements."""
        spec = host.spec
        self.backend, self.host, self._written = backend, host, written
        self.base: Tensor
        self.tensor: Tensor
        self.format: str | None = None
        self._checksum: bytes | None = None
        plain = spec.layout == "contiguous" or spec.layout in NPU_FORMATS
        alone = plain and not backend.guards_contiguous
        self._original = host.values if alone else host.buffer
        if reuse is not None and reuse.format is None:
            # New values in the same tensor, as an optimiser leaves them, show a cache keyed by address or identity.
            self.base, self.tensor = reuse.base.copy_(self._original), reuse.tensor.requires_grad_(False)
        else:
            if large and not written and backend.device.type == "cpu" and type(backend).place is Backend.place:
                self.base, self._checksum = self._original, checksum(host.buffer)  # a copy would double the memory
            else:
                self.base = backend.place(self._original)
            self.tensor = self.base.detach() if alone else host.view_of(self.base)
        if spec.layout in NPU_FORMATS:
            self.tensor, self.format = backend.cast(self.tensor, spec.layout)
            self.base = self.tensor.detach() if alone else self.base
        elif not alone and self.tensor.stride() != host.geometry.strides:
            raise Unsupported(f"the device cannot hold a view with strides {host.geometry.strides}")
        self._form = self._current_form()
        self.extent = Extent.of(self.base)

    def _current_form(self) -> tuple[object, ...]:
        return self.tensor.shape, self.tensor.stride(), self.tensor.dtype

    def damage(self, name: str) -> Result | None:
        if self._current_form() != self._form:
            return wrong(Symptom.MUTATION, f"the kernel changed the shape, strides or dtype of its {name}", name)
        if self._checksum is not None:
            if checksum(self.host.buffer) == self._checksum:
                return None
            return wrong(Symptom.MUTATION, f"the kernel changed its {name}, or wrote outside it", name)
        if self._has_its_poison() if self._written else self._is_unchanged():
            return None
        now = self.backend.fetch(self.base)
        values = now if self._original is self.host.values else self.host.view_of(now)
        if self._written or same_bits(values, self.host.values):
            return wrong(Symptom.MUTATION, f"the kernel wrote outside its {name}, into the poison around it", name)
        return wrong(Symptom.MUTATION, f"the kernel changed its {name}", name)

    def _has_its_poison(self) -> bool:
        if self._original is self.host.values:
            return True
        restored = self.backend.fetch(self.base).clone()
        self.host.view_of(restored).copy_(self.host.values)
        return same_bits(restored, self._original)

    def _is_unchanged(self) -> bool:
        if self.base.numel() <= FETCH or self.format is not None:
            return same_bits(self.backend.fetch(self.base), self._original)
        pieces = zip(self.base.view(-1).split(FETCH), self._original.view(-1).split(FETCH))
        return all(same_bits(self.backend.fetch(now), before) for now, before in pieces)
