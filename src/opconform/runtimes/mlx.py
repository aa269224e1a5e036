"""Apple's MLX, a library with an array type and an autograd of its own."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from opconform.backends.base import Backend, Description, Script, Unsupported
from opconform.cases.model import Call
from opconform.errors import BackendUnavailable
from opconform.operators.families import import_from_families
from opconform.operators.invoke import Kernel
from opconform.operators.mlx_bridge import from_torch

#: Each operator's function of MLX arrays, with any arguments that come before torch's.
_KERNELS = {op: partial(function) for module in import_from_families("mlx") for op, function in module.KERNELS.items()}
_IMPORTS = """\
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn"""


class Mlx(Backend):
    """The tensors stay on the CPU, and cross over inside the kernel."""

    host_copies = 6.0  # a copy on each side, channels last, and the unfolded windows

    def __init__(self, device: str) -> None:
        if device not in ("cpu", "gpu"):
            raise BackendUnavailable(f"MLX has no device {device!r}; write mlx:cpu or mlx:gpu")
        if not mx.is_available(mx.Device(getattr(mx, device))):
            raise BackendUnavailable("this build of MLX finds no GPU")
        self._device = device
        mx.set_default_device(getattr(mx, device))

    def describe(self) -> Description:
        return Description(f"MLX, {self._device}", {"mlx": mx.__version__})

    def require(self, call: Call) -> None:
        if call.op not in _KERNELS:
            raise Unsupported(f"MLX has no function {call.op}")
        if call.written:
            raise Unsupported("MLX writes none of its arguments")
        if call.rejects:  # the conversion's own refusal must not pass for MLX's
            raise Unsupported("MLX has rules of its own for which calls are valid")
        dtypes = {tensor.dtype for tensor in call.tensors.values()}
        if self._device == "gpu" and "f64" in dtypes:
            raise Unsupported("MLX has no float64 on a GPU")
        if any(dtype.startswith("f8") for dtype in dtypes):
            raise Unsupported("MLX has no float8 arrays")

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if "unsupported data type" in str(error):
                raise Unsupported(f"MLX has no {call.dtype} kernel for this call") from error
            raise

    def kernel(self, call: Call) -> Kernel:
        return partial(from_torch, _KERNELS[call.op])

    def script(self, call: Call) -> Script:
        function, first = _KERNELS[call.op].func, _KERNELS[call.op].args
        sources = {**_sources(from_torch), **_sources(function)}
        setup = "\n\n".join([f"{_IMPORTS}\n\nmx.set_default_device(mx.{self._device})\n", *sources.values()])
        leading = "".join(f"{each!r}, " for each in first)
        kernel = f"(lambda *args, **kwargs: from_torch({function.__name__}, {leading}*args, **kwargs))"
        return Script(setup, kernel)


def _sources(function: Callable[..., Any]) -> dict[str, str]:
    """The source of each of our functions that `function` names, and then its own."""
    own, sources = inspect.getsource(function), {}
    for word in dict.fromkeys(re.findall(r"\w+", own)):
        used = function.__globals__.get(word)
        if inspect.isfunction(used) and used is not function and used.__module__.startswith("opconform."):
            sources.update(_sources(used))
    return {**sources, function.__name__: own}
