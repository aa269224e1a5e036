"""Notices that torch was changed in this process, where a reference has to run beside the user's own code."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._device import DeviceContext

from opconform.cases.model import Call
from opconform.engine.forms import forms_of
from opconform.engine.referee import Referee
from opconform.engine.settings import CheckSettings
from opconform.engine.verdict import Stop

#: For each part of torch that a reference could use, where it came from or what state it is in.
Fingerprint = dict[str, str]

_NAMESPACES = {
    "torch": torch,
    "torch.Tensor": torch.Tensor,
    "torch.nn.functional": torch.nn.functional,
    "torch._C._nn": torch._C._nn,
    "torch.autograd": torch.autograd,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
}
#: The lines of the dispatcher's table for the kernels that a CPU tensor can reach.
_CPU_KERNEL = re.compile(r"^(?:CPU|AutogradCPU|Autograd|ADInplaceOrView|BackendSelect|Composite\w+)\b.*", re.MULTILINE)


def _functions() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for prefix, namespace in _NAMESPACES.items():
        members = {**vars(torch._C.TensorBase), **vars(namespace)} if namespace is torch.Tensor else vars(namespace)
        found |= {f"{prefix}.{name}": each for name, each in members.items() if callable(each)}
    return found


def _origin(function: Any) -> str:
    while hasattr(function, "__wrapped__") and _is_torchs_own(function):  # importing its compiler wraps some
        function = function.__wrapped__
    if code := getattr(function, "__code__", None):
        return f"{code.co_filename}:{code.co_firstlineno}"
    return f"{type(function).__name__} {getattr(function, '__qualname__', '')}"


def _is_torchs_own(function: Any) -> bool:
    return hasattr(function, "__code__") and Path(function.__code__.co_filename).is_relative_to(torch.__path__[0])


def fingerprint(_: Referee | None = None) -> Fingerprint:
    found = {name: _origin(function) for name, function in _functions().items()}
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            found[f"the CPU kernel of {name}"] = "\n".join(_CPU_KERNEL.findall(torch._C._dispatch_dump(name)))
    least, step = sys.float_info.min, sys.float_info.epsilon
    modes = [each for each in torch.overrides._get_current_function_mode_stack() if not isinstance(each, DeviceContext)]
    return found | {
        "the treatment of subnormal numbers": str(least / 2 > 0),
        "the rounding mode": str((1 + step / 4 > 1, 1 + step * 3 / 4 > 1)),
        "the stack of function and dispatch modes": str(len(modes) + torch._C._len_torch_dispatch_stack()),
    }


class Changes:
    """What differs here from the `pristine` fingerprint."""

    def __init__(self, pristine: Fingerprint) -> None:
        now, functions = fingerprint(), _functions()
        changed = [name for name, origin in pristine.items() if now.get(name, origin) != origin]
        #: Python functions matter only if the reference calls them. Vendors' packages replace many that it never does.
        self._traceable: dict[CodeType, str] = {
            functions[name].__code__: name for name in changed if hasattr(functions.get(name), "__code__")
        }
        self._certain = [name for name in changed if not hasattr(functions.get(name), "__code__")]

    def doubt(self, call: Call, position: int, settings: CheckSettings) -> str | None:
        """Why this call's reference cannot be trusted here."""
        reached = self._certain or (self._traceable and self._reached(call, position, settings))
        if not reached:
            return None
        return (
            f"the reference is not independent of the backend: {reached[0]} was changed in its process. "
            "Register the operator in a file that does not load the backend, and name that file in --operators"
            " or operators="
        )

    def _reached(self, call: Call, position: int, settings: CheckSettings) -> list[str]:
        reached = []

        def profile(frame: FrameType, event: str, _: Any) -> None:
            if event == "call" and frame.f_code in self._traceable:
                reached.append(self._traceable[frame.f_code])

        before, referee = sys.getprofile(), Referee()
        sys.setprofile(profile)
        try:
            with suppress(Stop):
                shapes = referee.prepare(call, position, settings, large=False).shapes
                if not call.rejects:  # a wrong result has the bound built too
                    forms = forms_of(call, shapes)
                    referee.verdict({name: torch.ones(each.shape, dtype=each.dtype) for name, each in forms.items()})
        finally:
            sys.setprofile(before)
        return reached
