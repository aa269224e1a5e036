"""Follows which values are results of the device, through copies, casts and NumPy.

A value's origins are the device's computations behind it, numbered in order. Tensors keep them on their storage.
A value with none may be a reference: what one of our operators gave on the CPU, or something made only of such.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.compat.values import is_on_npu, tensors_in
from opconform.intercept.spellings import in_families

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


class _ThreadState(threading.local):
    in_assertion = False


class Provenance:
    def __init__(self, on_comparison: Callable[[Any, Any], bool] = lambda left, right: False) -> None:
        self._numbers, self._thread = count(), _ThreadState()
        self._names: dict[int, str] = {}
        #: Hears of NumPy's `==` and `-` between two results of the device, and says if it is a comparison.
        self.on_comparison = on_comparison
        #: Results that the test looked at, or that lie behind one.
        self.read: set[int] = set()
        #: Results that met something other than the device, or went where they cannot be followed.
        self.vouched: set[int] = set()
        #: Results of our operators, and gradients.
        self.ours: set[int] = set()

    @property
    def in_assertion(self) -> bool:
        """Set while this thread runs an assertion, whose own arithmetic vouches for nothing."""
        return self._thread.in_assertion

    @in_assertion.setter
    def in_assertion(self, in_assertion: bool) -> None:
        self._thread.in_assertion = in_assertion

    def follow(self, name: str, operands: list[Tensor], result: Any, *, ours: bool) -> Any:
        """Mark what a torch call returned, and return it."""
        inherited = origins_of(operands)
        if isinstance(result, np.ndarray):
            return _Traced.of(result, inherited, self) if inherited else result
        if name in _TO_PYTHON:
            self.vouched |= inherited
        if name == "__setitem__":
            _mark(operands[0], inherited)
        parts = [part for part in tensors_in(result) if part.layout == torch.strided]
        writes = name.endswith("_") and not name.endswith("__")
        if name in ("grad", "_grad"):
            for part in parts:
                if is_on_npu(part) and not origins_of(part):
                    _mark(part, self._descend(name, NONE, ours=True))
            return result
        if not (writes or ours):  # views have their origins already
            parts = [part for part in parts if not any(_storage(part) is _storage(each) for each in operands)]
        if not parts or not operands:
            return result
        origins, reference = NONE, False
        if name == "copy_":
            origins, reference = origins_of(operands[1:]), is_reference(operands[-1])
        elif _MOVES.fullmatch(name) or (len(operands) == 1 and _SCALES.fullmatch(name)):
            origins, reference = origins_of(operands[0]), is_reference(operands[0])
        elif _FRESH.fullmatch(name):
            pass
        elif not is_on_npu(parts[0]):
            reference = all(map(is_reference, operands)) or (in_families(name) and not inherited)
            self.vouched |= inherited
        elif all(map(is_reference, operands)) and not in_families(name):
            reference = True
        else:
            origins = self._descend(name, inherited, ours=ours)
        for part in parts:
            _mark(part, origins, reference=reference)
        return result

    def _descend(self, name: str, inherited: Origins, *, ours: bool) -> Origins:
        ancestors, number = sorted(inherited), next(self._numbers)
        self._names[number] = name
        self.read.update(ancestors[:-_ANCESTORS_KEPT])
        if ours:
            self.ours.add(number)
        return frozenset([*ancestors[-_ANCESTORS_KEPT:], number])

    def is_one_sided(self, left: Origins, right: Origins) -> bool:
        """Whether one side is the other's input, as in a round trip, or had only the same last steps on the device."""
        while left and right and max(left) not in self.ours and self._names[max(left)] == self._names[max(right)]:
            left, right = left - {max(left)}, right - {max(right)}
        return left < right or right < left


def origins_of(value: Any) -> Origins:
    if isinstance(value, (list, tuple)):
        return NONE.union(*map(origins_of, value))
    return getattr(_storage(value) if isinstance(value, Tensor) else value, "opconform_origins", NONE)


def is_reference(value: Any) -> bool:
    while isinstance(value, np.ndarray):  # down to the tensor that it views, if any
        value = value.base
    return isinstance(value, Tensor) and getattr(_storage(value), "opconform_reference", False)


def _storage(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # sparse, batched, lazy and the like
        return tensor


def _mark(tensor: Tensor, origins: Origins, *, reference: bool = False) -> None:
    vars(_storage(tensor)).update(opconform_origins=origins, opconform_reference=reference)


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
        if self.provenance and not self.provenance.in_assertion:
            function, operands = context[:2] if context else (None, ())
            pairs_results = function in (np.equal, np.subtract) and all(map(origins_of, operands[:2]))
            if not (pairs_results and self.provenance.on_comparison(*operands[:2])):
                self.provenance.vouched |= self.opconform_origins | origins_of(operands)
        plain = array.view(np.ndarray)
        return plain[()] if plain.ndim == 0 else plain

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))
