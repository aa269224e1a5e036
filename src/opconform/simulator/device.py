"""Registers the simulated device with torch. None of this can be undone."""

from __future__ import annotations

import os
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.library import Library, fallthrough_kernel

from opconform.simulator import dispatch, internals
from opconform.simulator.kernels import ROUNDED_IN_STEPS, Kernel, rounded_once
from opconform.simulator.memory import DEVICE_TYPE, device_storage, host_storage
from opconform.simulator.state import state

_KEY = "PrivateUse1"
_LEFT_IN_PARTS = ("aten::_pack_padded_sequence",)  # takes and gives CPU tensors beside the device's
_DESERIALIZER_PRIORITY = 19  # ahead of torch's own for this device, which allocates through a missing allocator

_libraries: list[Library] = []  # a library's kernels last only as long as it does


def register(module: ModuleType) -> None:
    internals.add_device(DEVICE_TYPE, module)
    _register_kernels()
    _patch_storages()
    internals.print_through_cpu(DEVICE_TYPE)
    internals.allow_on_lazy_parameters(getattr(Tensor, DEVICE_TYPE))
    # torch would ask the device for pinned memory. Every transfer is synchronous, so any memory will do.
    Tensor.pin_memory = lambda self, device=None: self.clone()  # type: ignore[method-assign]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=state.after_fork)


def _register_kernels() -> None:
    everything, aten = Library("_", "IMPL"), Library("aten", "IMPL")
    _libraries.extend((everything, aten))
    everything.fallback(dispatch.run, _KEY)
    everything.fallback(fallthrough_kernel, f"Autocast{_KEY}")
    for schema in internals.explicit_composites():
        if not dispatch.is_view(schema) and schema.name not in _LEFT_IN_PARTS:
            name, overload = schema.name.removeprefix("aten::"), schema.overload_name
            aten.impl(f"{name}.{overload}" if overload else name, _whole(name, overload), _KEY)
    for key in (_KEY, f"Autograd{_KEY}"):
        aten.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
        for name in ROUNDED_IN_STEPS:
            aten.impl(name, rounded_once(name, internals.composite_kernel(getattr(torch.ops.aten, name).default)), key)


def _whole(name: str, overload: str) -> Kernel:
    @cache
    def operator() -> Any:  # looked up at first use: most of these are never called
        return getattr(getattr(torch.ops.aten, name), overload or "default")

    return lambda *args, **kwargs: dispatch.run(operator(), *args, **kwargs)


def _can_share_data(tensor: Tensor, other: Tensor) -> bool:
    """Whether `tensor.data = other` is allowed, as `Module.npu()` needs it to be."""
    return all(t.layout == torch.strided and t.device.type in ("cpu", DEVICE_TYPE) for t in (tensor, other))


def _patch_storages() -> None:
    """Keep making, copying, saving and loading away from the device's allocator, since it has none."""
    storages: Any = UntypedStorage
    new, clone, cpu = storages.__new__, storages.clone, storages.cpu

    def new_storage(cls: type, *args: Any, **kwargs: Any) -> UntypedStorage:
        if kwargs.get("device") is None or torch.device(kwargs["device"]).type != DEVICE_TYPE:
            return new(cls, *args, **kwargs)
        return device_storage(new(cls, *args))

    def clone_storage(self: Any) -> UntypedStorage:
        if self.device.type != DEVICE_TYPE:
            return clone(self)
        copy: Any = device_storage(clone(host_storage(self)))
        copy.npu_format = self.npu_format
        return copy

    def storage_to_cpu(self: UntypedStorage) -> UntypedStorage:
        return clone(host_storage(self)) if self.device.type == DEVICE_TYPE else cpu(self)

    def restore(storage: Any, location: str) -> UntypedStorage | None:
        return device_storage(storage) if location.partition(":")[0] == DEVICE_TYPE else None

    storages.__new__, storages.clone, storages.cpu = staticmethod(new_storage), clone_storage, storage_to_cpu
    torch.serialization.register_package(_DESERIALIZER_PRIORITY, lambda storage: None, restore)
