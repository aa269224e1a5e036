"""Tells an error that only the stand-in would raise from a fault of the test."""

from __future__ import annotations

import re
from types import ModuleType

from torch import Tensor

ONE_DEVICE = "the simulator has one device"

_MODULES = re.compile(r"(torch_npu|torch\.ops\.npu)(\..*)?")
_TENSOR_METHODS = re.compile(r"npu_\w+|one_|fast_gelu|copy_memory_")
_IMPORTED_NAME = re.compile(r"cannot import name '(\w+)'")
_NO_CPU_KERNEL = re.compile(r"Could not run '([\w:.]+)' with arguments from the '(CPU|\w+(npu|PrivateUse1))' backend")


def why_lacking(error: BaseException) -> str | None:
    if name := _missing_name(error):
        return f"the simulator does not have {name}"
    if isinstance(error, NotImplementedError) and "PrivateUse1HooksInterface" in str(error):
        return "the simulator has no random generator or pinned memory of its own"
    return str(error) if isinstance(error, RuntimeError) and str(error).endswith(ONE_DEVICE) else None


def _missing_name(error: BaseException) -> str | None:
    if isinstance(error, ImportError) and _MODULES.fullmatch(error.name or ""):
        match = _IMPORTED_NAME.match(str(error))
        return f"{error.name}.{match[1]}" if match else error.name
    if isinstance(error, AttributeError):
        if isinstance(error.obj, ModuleType) and _MODULES.fullmatch(error.obj.__name__):
            return f"{error.obj.__name__}.{error.name}"
        if isinstance(error.obj, Tensor) and _TENSOR_METHODS.fullmatch(error.name or ""):
            return f"Tensor.{error.name}"
    if isinstance(error, NotImplementedError) and (match := _NO_CPU_KERNEL.match(str(error))):
        return match[1]
    return None
