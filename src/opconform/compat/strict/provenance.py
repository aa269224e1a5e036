"""Follows which values are results of the device, through copies, casts and NumPy.

A value's origins are the device's computations behind it, numbered in order. Tensors keep them on their storage.
"""

from __future__ import annotations

import re
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.compat.values import is_on_npu, tensors_in

Origins = frozenset[int]
NONE: Origins = frozenset()

#: Calls that give their first operand's values again.
_MOVES = re.compile(
    r"to|_to_copy|npu|cpu|type|type_as|float|half|bfloat16|double|int|long|clone|contiguous|reshape|flatten|detach_?"
    r"|requires_grad_?|__deepcopy__|__getitem__|as_tensor|tensor|_?npu_(format|dtype)_cast_?"
)
#: With one tensor, these only shape a test's data.
_SCALES = re.compile(r"_*[ri]?(add|sub|mul|div|truediv|neg)_*")
#: Calls whose results owe nothing to their operands' values.
_FRESH = re.compile(r".*_like|new_.*|(uniform|normal|random|fill|zero)_")
_TO_PYTHON = ("item", "tolist", "__bool__", "__float__", "__int__")
_ANCESTORS_KEPT = 256


class Provenance:
    def __init__(self) -> None:
        self._numbers = count()
        #: Results that met something other than the device, or went where they cannot be followed.
        self.vouched: set[int] = set()
        #: Results of our operators.
        self.ours: set[int] = set()
        #: Set while an assertion runs, whose own arithmetic vouches for nothing.
        self.resting = False

    def follow(self, name: str, operands: list[Tensor], result: Any, *, ours: bool) -> Any:
        """Mark what a torch call returned, and return it."""
        inherited = origins_of(operands)
        if isinstance(result, np.ndarray):
            return _Traced.of(result, inherited, self) if inherited else result
        if name in _TO_PYTHON:
            self.vouched |= inherited
        parts = [part for part in tensors_in(result) if part.layout == torch.strided]
        writes = name.endswith("_") and not name.endswith("__")
        if name in ("grad", "_grad"):
            for part in parts:
                if is_on_npu(part) and not origins_of(part):
                    _mark(part, frozenset({next(self._numbers)}))
            return result
        if not (writes or ours):  # views have their origins already
            parts = [part for part in parts if not any(_storage(part) is _storage(each) for each in operands)]
        if not parts or not operands:
            return result
        if name == "copy_":
            origins = origins_of(operands[1:])
        elif _MOVES.fullmatch(name) or (len(operands) == 1 and _SCALES.fullmatch(name)):
            origins = origins_of(operands[0])
        elif _FRESH.fullmatch(name):
            origins = NONE
        elif is_on_npu(parts[0]):
            origins = frozenset([*sorted(inherited)[-_ANCESTORS_KEPT:], next(self._numbers)])
            self.ours.update([max(origins)] if ours else [])
        else:
            origins = NONE
            self.vouched |= inherited
        for part in parts:
            _mark(part, origins)
        return result


def origins_of(value: Any) -> Origins:
    if isinstance(value, list):
        return NONE.union(*map(origins_of, value))
    return getattr(_storage(value) if isinstance(value, Tensor) else value, "opconform_origins", NONE)


def _storage(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):  # sparse, batched and the like
        return tensor


def _mark(tensor: Tensor, origins: Origins) -> None:
    _storage(tensor).opconform_origins = origins


class _Traced(np.ndarray):
    """An array whose views, copies and casts remember its origins. Arithmetic on it gives plain arrays."""

    opconform_origins = NONE
    provenance: Provenance | None = None

    @classmethod
    def of(cls, array: Any, origins: Origins, provenance: Provenance) -> _Traced:
        traced = array.view(cls)
        traced.opconform_origins, traced.provenance = origins, provenance
        return traced

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, _Traced):
            self.opconform_origins, self.provenance = source.opconform_origins, source.provenance

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if self.provenance and not self.provenance.resting:
            self.provenance.vouched |= self.opconform_origins
        plain = array.view(np.ndarray)
        return plain[()] if plain.ndim == 0 else plain

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))
