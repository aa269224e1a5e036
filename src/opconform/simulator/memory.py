"""Device tensors are plain tensors whose `npu` storage points at host memory, so crossing over copies nothing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from opconform.simulator import internals
from opconform.simulator.formats import fresh_format

DEVICE_TYPE = "npu"
CPU = torch.device("cpu")

_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


def device_storage(host: UntypedStorage, rank: int = 1) -> UntypedStorage:
    """A device storage that keeps `host` alive. torch preserves a storage's attributes as long as the storage."""
    storage: Any = internals.storage_over(host, torch.device(DEVICE_TYPE, 0))
    storage.host = host
    storage.npu_format = fresh_format(rank)
    return storage


def host_storage(storage: Any) -> UntypedStorage:
    try:
        return storage.host
    except AttributeError:  # torch made it itself around a pointer of ours, as it does when it unpickles
        return internals.storage_over(storage, CPU)


def to_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same memory."""
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(host_storage(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride())
    internals.copy_lazy_signs(tensor, alias)
    return alias


def to_device(host: Tensor) -> Tensor:
    """A device tensor over the same memory."""
    tensor = internals.blank_tensor(host.dtype)
    _point(tensor, device_storage(host.untyped_storage(), host.dim()), host)
    internals.copy_lazy_signs(host, tensor)
    return tensor


def follow(tensor: Tensor, alias: Tensor) -> None:
    """Bring `tensor` in line with its host alias, which an operator may have reshaped or reallocated."""
    storage, host = tensor.untyped_storage(), alias.untyped_storage()
    if (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
        _point(tensor, device_storage(host, alias.dim()), alias)
    elif _geometry(tensor) != _geometry(alias):
        _point(tensor, storage, alias)


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _point(tensor: Tensor, storage: UntypedStorage, like: Tensor) -> None:
    internals.call_cpu_kernel(_SET_STORAGE, tensor, storage, *_geometry(like))
