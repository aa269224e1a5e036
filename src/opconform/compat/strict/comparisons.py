"""Finds the comparisons that prove nothing of the device: of it with itself, and of the CPU with itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.compat import places
from opconform.compat.model import SourceLine, StrictFinding
from opconform.compat.strict.provenance import Origins, Provenance, is_reference, origins_of
from opconform.simulator.internals import unobserved

ARRAYS = (Tensor, np.ndarray)

_AGREEMENT = 0.02  # of the largest element: a few roundings in bfloat16


class Comparisons:
    """The comparisons that one test made."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self._both_on_device: list[tuple[SourceLine, Origins, Origins]] = []
        #: Whether it compared arrays of which neither is known to come from the device.
        self._lost_track = False
        #: The first comparison of two references, and whether any other values may have been compared.
        self.both_on_cpu: SourceLine | None = None
        self.has_others = False

    def add(self, left: Any, right: Any) -> None:
        if is_reference(left) and is_reference(right):
            self.both_on_cpu = self.both_on_cpu or places.here()
        else:
            self.has_others |= holds_values(left) or holds_values(right)
        ours, theirs = origins_of(left), origins_of(right)
        if not (ours and theirs):
            self._provenance.vouched |= ours | theirs
            self._lost_track |= not (ours or theirs) and isinstance(left, ARRAYS) and left is not right
        elif not self._provenance.is_one_sided(ours, theirs):
            self._both_on_device.append((places.here(), ours, theirs))

    def add_if_agreeing(self, left: Any, right: Any) -> bool:
        """Two results that differ are there to be told apart, or to be computed with."""
        if agreeing := _agree(left, right):
            self.add(left, right)
        return agreeing

    def findings(self) -> list[StrictFinding]:
        if self._lost_track:
            return []
        message = "the device is compared with itself: both sides are its results, so a shared fault passes"
        return [
            StrictFinding(place, "self-comparison", message)
            for place, left, right in self._both_on_device
            if self._provenance.vouched.isdisjoint((max(left), max(right)))
            and (left != right or max(left) in self._provenance.ours)
        ]


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def holds_values(value: Any) -> bool:
    """As opposed to a shape, a dtype or a device."""
    return any(map(holds_values, value)) if is_sequence(value) else isinstance(value, (*ARRAYS, float, np.floating))


def _agree(left: Any, right: Any) -> bool:
    try:
        with unobserved():
            x, y = (
                (each.detach().cpu() if isinstance(each, Tensor) else torch.tensor(np.array(each))).float().nan_to_num()
                for each in (left, right)
            )
            return x.shape == y.shape and bool((x - y).abs().max() <= _AGREEMENT * x.abs().max())
    except (RuntimeError, TypeError, ValueError):  # empty, batched and the like
        return False
