"""The private entry points of torch that the simulated device rests on. `obstacle` checks that they exist."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

_torch: Any = torch  # little of what follows is in torch's annotations

_REQUIRED = (
    "utils.backend_registration._setup_privateuseone_for_python_backend",
    "_C._acc.create_empty_tensor",
    "_C._acc.DeviceGuard",
    "_C.DisableTorchFunction",
    "_C._construct_storage_from_data_pointer",
    "_C._dispatch_get_registrations_for_dispatch_key",
    "_C._get_mkldnn_enabled",
    "_C._get_nnpack_enabled",
    "_C._get_schema",
    "_C._set_conj",
    "_C._set_mkldnn_enabled",
    "_C._set_neg",
    "_C._set_nnpack_enabled",
    "_ops.OpOverload.redispatch",
    "_tensor_str._tensor_str",
    "autograd._engine_run_backward",
    "library.Library.fallback",
)


def obstacle() -> str | None:
    """Why this torch cannot take a device written in Python."""
    for path in _REQUIRED:
        try:
            attrgetter(path)(torch)
        except AttributeError:
            return f"torch {torch.__version__} has no torch.{path}; the simulator is known to run on 2.11 and 2.13"
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone":
        return (
            f"torch has one slot for an added device, and {owner!r} holds it in this process; "
            "set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to keep it free"
        )
    return None


def add_device(name: str, module: ModuleType) -> None:
    """Give torch's spare device slot a name and a `torch.<name>` module."""
    interrupted: list[BaseException] = []
    device_type = _torch._C._autograd.DeviceType.PrivateUse1
    raise_pending_error = ctypes.pythonapi.PyErr_Occurred  # ctypes raises whatever is pending after a call

    class Guard(_torch._C._acc.DeviceGuard):  # type: ignore[misc]
        def type_(self) -> Any:
            # C++ asks this while it unwinds from a Python error, and aborts if the answer comes with the error set.
            try:
                raise_pending_error()
            except BaseException as error:
                interrupted.append(error)
            return device_type

    run_engine = _torch.autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        interrupted.clear()
        try:
            # The device is the host, so a thread of its own would only add a hand-over to every pass.
            with torch.autograd.set_multithreading_enabled(False):
                return run_engine(*args, **kwargs)
        except Exception:
            if not interrupted:
                raise
        raise interrupted.pop(0)

    _torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module, device_guard=Guard())
    _torch.autograd._engine_run_backward = run_backward


def print_through_cpu(device_type: str) -> None:
    """torch formats values in float64, which the device would warn of."""
    format_values = _torch._tensor_str._tensor_str
    _torch._tensor_str._tensor_str = lambda tensor, indent: format_values(
        tensor.cpu() if tensor.device.type == device_type else tensor, indent
    )


def allow_on_lazy_parameters(method: Callable[..., Any]) -> None:
    _torch.nn.parameter.UninitializedTensorMixin._allowed_methods.append(method)


def is_tracing() -> bool:
    return _torch.jit.is_tracing()


def unobserved() -> AbstractContextManager[None]:
    """Hides calls from torch function modes, which see nothing of a real device's kernels."""
    return _torch._C.DisableTorchFunction()


def storage_over(memory: UntypedStorage, device: torch.device) -> UntypedStorage:
    """A storage on `device` that points at `memory`, and does not own it."""
    return _torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())


def blank_tensor(dtype: torch.dtype) -> Tensor:
    """A tensor on the added device, made without dispatching."""
    return _torch._C._acc.create_empty_tensor((0,), dtype)


def copy_lazy_signs(source: Tensor, target: Tensor) -> None:
    if source.is_conj():
        _torch._C._set_conj(target, True)
    if source.is_neg():
        _torch._C._set_neg(target, True)


@cache
def _cpu_key() -> Any:
    return _torch._C.DispatchKeySet(_torch._C.DispatchKey.CPU)


def call_cpu_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The CPU's kernel on the device's own tensors. Sound only for operators that touch no element."""
    return operator.redispatch(_cpu_key(), *args, **kwargs)


def composite_kernel(operator: Any) -> Callable[..., Any]:
    """torch's definition of `operator` in terms of others, whatever has been registered over it."""
    return lambda *args, **kwargs: operator._op_dk(_torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def schema_of(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def explicit_composites() -> Iterator[torch.FunctionSchema]:
    """The aten operators that torch would break into others before a device's fallback saw them."""
    names = {
        name
        for key in ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
        for name in _torch._C._dispatch_get_registrations_for_dispatch_key(key)
        if name.startswith("aten::")
    }
    for name in names:
        base, _, overload = name.partition(".")
        yield _torch._C._get_schema(base, overload)


@contextmanager
def without_convolution_libraries() -> Iterator[None]:
    """torch's public switches for oneDNN and NNPACK also reset their other settings."""
    onednn, nnpack = _torch._C._get_mkldnn_enabled(), _torch._C._get_nnpack_enabled()
    _torch._C._set_mkldnn_enabled(False)
    _torch._C._set_nnpack_enabled(False)
    try:
        yield
    finally:
        _torch._C._set_mkldnn_enabled(onednn)
        _torch._C._set_nnpack_enabled(nnpack)
