"""A tensor's memory as addresses and bytes, which no operator that a backend has replaced can misreport."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from torch import Tensor

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_memoryview = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100


def span(tensor: Tensor) -> int:
    """How many bytes lie from its first element to the end of its last, gaps included."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    return tensor.element_size() * (1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride())))


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes that a CPU tensor spans. They are valid only while the tensor lives."""
    return _memoryview(tensor.data_ptr(), span(tensor), _READ_ONLY)


def same_bits(first: Tensor, second: Tensor) -> bool:
    """Equality of two CPU tensors, under which NaN is itself."""
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    first, second = first.contiguous(), second.contiguous()
    return not first.numel() or not _memcmp(first.data_ptr(), second.data_ptr(), first.nbytes)


class Extent(NamedTuple):
    """Where a tensor lies, on any device."""

    #: Addresses can be compared only within one region. On some devices a storage's address is just a handle.
    region: int
    start: int
    stop: int

    @classmethod
    def of(cls, tensor: Tensor) -> Extent | None:
        """None for an empty tensor, and on lazy devices, which have no address to give."""
        try:
            start, region = tensor.data_ptr(), 0 if tensor.is_cpu else tensor.untyped_storage().data_ptr()
        except (RuntimeError, NotImplementedError):
            return None
        return cls(region, start, start + length) if start and (length := span(tensor)) else None


def overlap(first: Extent | None, second: Extent | None) -> bool:
    if first is None or second is None:
        return False
    return first.region == second.region and first.start < second.stop and second.start < first.stop
