"""One generic kernel for the device: alias the operands as CPU tensors, compute, and alias the results back."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from opconform.simulator import internals, quirks
from opconform.simulator.kernels import Kernel, host_kernel
from opconform.simulator.lacks import ONE_DEVICE
from opconform.simulator.memory import CPU, DEVICE_TYPE, follow, host_storage, to_device, to_host
from opconform.simulator.state import state

_TRANSFERS = {"copy_", "copy", "_to_copy", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may be on the CPU
_READ_BY_HOST = {"_local_scalar_dense", "equal", "nonzero"}


def is_view(schema: torch.FunctionSchema) -> bool:
    return any(result.alias_info is not None and not result.alias_info.is_write for result in schema.returns)


def run(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    with internals.unobserved():
        return _kernel_for(operator)(*args, **kwargs)


@cache
def _kernel_for(operator: Any) -> Kernel:
    schema = internals.schema_of(operator)
    if is_view(schema) or (schema.name == "aten::set_" and schema.overload_name.startswith("source")):
        return partial(internals.call_cpu_kernel, operator)
    if schema.name == "aten::record_stream":
        return lambda tensor, stream: None
    kernel = _DeviceKernel(operator, schema)
    return partial(_traceable, kernel) if operator is torch.ops.aten.convolution.default else kernel


def _traceable(convolution: Kernel, *args: Any) -> Any:
    """`torch.jit.trace` records no `convolution`, only the `_convolution` that it expects below it."""
    return (
        torch.ops.aten._convolution(*args, False, False, True, True) if internals.is_tracing() else convolution(*args)
    )


class _DeviceKernel:
    def __init__(self, operator: Any, schema: torch.FunctionSchema) -> None:
        self.name = schema.name.removeprefix("aten::")
        self.compute = host_kernel(operator, schema)
        self.written = [(at, arg.name) for at, arg in enumerate(schema.arguments) if arg.is_write]
        # For each result, the written argument that it is, if any.
        by_alias = {_alias(arg): (at, arg.name) for at, arg in enumerate(schema.arguments) if arg.is_write}
        self.returned = [by_alias.get(_alias(result)) if result.alias_info else None for result in schema.returns]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state.initialize()
        self._show_faults()
        if state.observer:
            state.observer(self.name)
        if self.name == "_to_copy":
            _restrict_conversion(args[0], kwargs)
        stays = _take_device(kwargs)
        if not stays or self.name in _READ_BY_HOST or (self.name == "copy_" and args[0].is_cpu):
            state.synchronize()

        host_args = [self._alias_operand(arg) for arg in args]
        host_kwargs = {name: self._alias_operand(arg) for name, arg in kwargs.items()}
        if state.settings.quirks:
            result = quirks.launch(self.name, args, host_args, lambda: self.compute(*host_args, **host_kwargs))
        else:
            result = self.compute(*host_args, **host_kwargs)

        for place in self.written:
            _follow(_pick(place, args, kwargs), _pick(place, host_args, host_kwargs))
        if not stays or not self.returned:
            return result
        parts = [
            _pick(place, args, kwargs) if place else _map_tensors(to_device, part)
            for place, part in zip(self.returned, result if len(self.returned) > 1 else [result])
        ]
        return tuple(parts) if len(parts) > 1 else parts[0]

    def _alias_operand(self, value: Any, listed: bool = False) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                return to_host(value)
            if value.dim() and self.name not in _TRANSFERS and not (listed and self.name in _INDEXING):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{DEVICE_TYPE}:0 and cpu! (in {self.name})"
                )
        elif isinstance(value, list):
            return [self._alias_operand(item, True) for item in value]
        elif isinstance(value, UntypedStorage):
            return host_storage(value)
        return value

    def _show_faults(self) -> None:
        if self.name in state.settings.cpu_fallback:
            if os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1":
                raise RuntimeError(
                    f"The operator 'aten::{self.name}' has no NPU kernel, "
                    "but CPU fallback is disabled by TORCH_NPU_FALLBACK_CPU_DISABLE=1."
                )
            state.warn_once(
                f"CAUTION: The operator 'aten::{self.name}' has no NPU kernel and will fall back to run on the CPU."
            )
        if self.name in state.settings.failing:
            state.error = state.error or f"the simulated device failed in {self.name}"
            if os.environ.get("ASCEND_LAUNCH_BLOCKING") == "1":
                state.synchronize()


def _alias(argument: Any) -> frozenset[str]:
    return frozenset(argument.alias_info.before_set)


def _pick(place: tuple[int, str], args: Any, kwargs: dict[str, Any]) -> Any:
    at, name = place
    return args[at] if at < len(args) else kwargs.get(name)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, list):
        return [_map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def _follow(operand: Any, alias: Any) -> None:
    if isinstance(operand, list):
        for pair in zip(operand, alias):
            _follow(*pair)
    elif operand is not alias:
        follow(operand, alias)


def _take_device(kwargs: dict[str, Any]) -> bool:
    """Point a call's `device` at the host, and say whether its results belong on the NPU."""
    kwargs.pop("pin_memory", None)
    device = kwargs.get("device")
    if device is None:
        return True
    if device.type != DEVICE_TYPE:
        return False
    check_index(device.index or 0)
    kwargs["device"] = CPU
    return True


def check_index(index: int) -> None:
    if index != 0:
        raise RuntimeError(f"invalid device {DEVICE_TYPE}:{index}: {ONE_DEVICE}")


def _restrict_conversion(source: Tensor, options: dict[str, Any]) -> None:
    """torch_npu's limits on `Tensor.to`."""
    options.pop("non_blocking", None)
    if options.get("memory_format") not in (None, torch.preserve_format, torch.contiguous_format):
        raise RuntimeError("Only contiguous_format or preserve_format is supported.")
    if options.get("dtype") == torch.float64 != source.dtype and options.get("device") is None:
        state.warn_once("The device has no double dtype, so the cast gives float.")
        options["dtype"] = torch.float32
