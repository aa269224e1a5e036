"""Any torch device, running torch's own kernels."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, reduce
from importlib.metadata import entry_points
from typing import Any

import torch

from opconform.backends.base import Backend, Description, Script, Unsupported
from opconform.backends.fallbacks import raising_on_warnings
from opconform.backends.hardware import nvidia_driver
from opconform.cases.model import Call
from opconform.errors import BackendUnavailable, describe_error
from opconform.numerics.allowances import HALF_ACCUMULATE, TF32, Allowances

#: How torch says that a device lacks a kernel or a dtype, where it does not raise NotImplementedError.
_NO_KERNEL = re.compile(
    r"not implemented for '\w+'|not (currently )?(supported|implemented) (on|for) (the )?MPS|doesn't support float64"
    r"|aspect fp64 is not supported"
)
#: These change which kernels run, or how they round.
_RECORDED_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_ENABLE_MPS_FALLBACK",
    "PYTORCH_MPS_FAST_MATH",
    "PYTORCH_ENABLE_XPU_FALLBACK",
)
#: How a CUDA build says that this is simply a machine without a GPU.
_NO_GPU = re.compile(r"Found no NVIDIA driver|No (CUDA|HIP) GPUs are available|not compiled with CUDA")


@cache
def load_extensions() -> dict[str, str]:
    """Import the device extensions that `import torch` would, and return why any of them failed.

    Workers turn torch's own autoload off, so that a broken extension costs only its own device.
    """
    failures = {}
    for entry in entry_points(group="torch.backends"):
        try:
            entry.load()()
        except Exception as error:
            failures[entry.name] = describe_error(error, 300)
    return failures


def device_count(kind: str) -> int:
    module = getattr(torch, kind, None)
    return module.device_count() if module is not None and module.is_available() else 0


def cuda_obstacle() -> str | None:
    """Why a GPU that this machine seems to have cannot be used. Call it where CUDA is not available."""
    driver = nvidia_driver()
    if not (torch.version.cuda or torch.version.hip):
        return driver and f"this machine has an NVIDIA driver ({driver}), but torch {torch.__version__} lacks CUDA"
    try:
        torch.cuda.init()
        cause = None
    except Exception as error:
        cause = describe_error(error, 500)
    if not driver and (cause is None or _NO_GPU.search(cause)):
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
    return f"CUDA cannot start: {cause or 'torch finds no device'}{hint}"


class TorchDevice(Backend):
    def __init__(self, name: str | torch.device = "cpu") -> None:
        self.device = torch.device(name)
        self._module: Any = None
        if self.device.type == "cpu":
            self.device = torch.device("cpu")
            return
        if self.device.type == "meta":
            raise BackendUnavailable("meta tensors hold no values to check")
        self._module = getattr(torch, self.device.type, None)
        if self._module is not None and (count := device_count(self.device.type)) <= (self.device.index or 0):
            raise BackendUnavailable(f"torch {torch.__version__} finds {count or 'no'} {self.device.type} device(s)")
        try:
            if self.device.index is not None and (set_device := getattr(self._module, "set_device", None)):
                set_device(self.device.index)
            torch.ones(1).to(self.device).cpu()
        except Exception as error:
            raise BackendUnavailable(f"torch cannot use {name}: {describe_error(error, 300)}") from None

    def describe(self) -> Description:
        if self.device.type == "cpu":
            switches = {"cpu_capability": torch.backends.cpu.get_cpu_capability()}
            return Description(f"cpu ({platform.machine()})", switches=switches)
        name = str(self.device)
        with suppress(Exception):  # not every device has a name
            name = f"{self._module.get_device_name(self.device)} ({self.device})"
        variables = {key: value for key, value in os.environ.items() if key in _RECORDED_VARIABLES}
        return Description(name, switches={"deterministic": torch.are_deterministic_algorithms_enabled(), **variables})

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        try:
            with nullcontext() if self.device.type == "cpu" else raising_on_warnings():
                yield
        except (RuntimeError, TypeError) as error:
            if _NO_KERNEL.search(describe_error(error)):
                raise Unsupported(str(error)) from error
            raise

    def synchronize(self) -> None:
        if hasattr(self._module, "synchronize"):
            self._module.synchronize()


class Cuda(TorchDevice):
    """By default cuDNN uses TF32, and cuBLAS may add up in half precision. The bounds allow for neither."""

    def __init__(self, name: str | torch.device, allow: Allowances) -> None:
        super().__init__(name)
        self._allow = allow

    def _switches(self, op: str) -> dict[str, Any]:
        """By their paths from `torch.backends`, in the order in which to set them."""
        allowed = self._allow.for_operator(op)
        tf32, in_half = TF32 in allowed, HALF_ACCUMULATE in allowed
        switches: dict[str, Any] = {"cudnn.allow_tf32": tf32, "cuda.matmul.allow_tf32": tf32}
        switches |= {f"cuda.matmul.allow_{half}_reduced_precision_reduction": in_half for half in ("fp16", "bf16")}
        if hasattr(torch._C, "_get_cublas_allow_fp16_accumulation"):
            switches["cuda.matmul.allow_fp16_accumulation"] = False
        if hasattr(torch.backends, "fp32_precision"):  # these overrule the older two, which must agree to be read
            for owner in ("cudnn.conv", "cudnn.rnn", "cuda.matmul"):
                switches[f"{owner}.fp32_precision"] = "tf32" if tf32 else "ieee"
        return switches

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        wanted, before = self._switches(call.op), {}
        for path in wanted:
            with suppress(RuntimeError):  # an older switch cannot be read once a newer one contradicts it
                before[path] = reduce(getattr, path.split("."), torch.backends)
        _set_switches(wanted)
        try:
            with super().running(call):
                yield
        finally:
            _set_switches(before)

    def describe(self) -> Description:
        cudnn, device = torch.backends.cudnn, super().describe()
        versions = {"cuda": torch.version.cuda, "hip": torch.version.hip, "cudnn": cudnn.version()}
        switches = {**self._switches(""), **device.switches}
        switches |= {f"cudnn.{name}": getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
        if only := sorted(op for kind, op in self._allow.entries if kind == TF32 and op):
            switches["allow_tf32_for"] = only
        known = {name: str(version) for name, version in versions.items() if version}
        return Description(device.device, known, switches)

    def script(self, call: Call) -> Script:
        return Script(
            "\n".join(f"torch.backends.{path} = {value!r}" for path, value in self._switches(call.op).items())
        )


def _set_switches(switches: dict[str, Any]) -> None:
    for path, value in switches.items():
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, torch.backends), name, value)
