"""Apple's MLX, a library with an array type and an autograd of its own."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from opconform.backends.base import Backend, Description, Script, Unsupported
from opconform.cases.model import Call
from opconform.errors import BackendUnavailable
from opconform.ops.invoke import Kernel
from opconform.runtimes import mlx_kernels as kernels

#: For each operator: its function, and any arguments that come before torch's.
_OPERATORS: dict[str, tuple[Any, ...]] = {
    **{
        f"{function.__name__}{rank}d": (function, rank)
        for function in (kernels.conv, kernels.conv_transpose, kernels.max_pool, kernels.avg_pool)
        for rank in (1, 2, 3)
    },
    **{function.__name__: (function,) for function in (kernels.pad, kernels.group_norm, kernels.interpolate)},
}
_HELPERS = (
    kernels.to_mlx,
    kernels.to_torch,
    kernels.from_torch,
    kernels.lacks,
    kernels.channels_last,
    kernels.with_bias,
)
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
        if call.op not in _OPERATORS:
            raise Unsupported(f"MLX has no function {call.op}")
        if call.rejects:  # the conversion's own refusal must not pass for MLX's
            raise Unsupported("MLX has rules of its own for which calls are valid")
        if self._device == "gpu" and call.input.dtype == "f64":
            raise Unsupported("MLX has no float64 on a GPU")

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            if "unsupported data type" in str(error):
                raise Unsupported(f"MLX has no {call.input.dtype} kernel for this call") from error
            raise

    def kernel(self, call: Call) -> Kernel:
        function, *first = _OPERATORS[call.op]
        return partial(kernels.from_torch, function, *first)

    def script(self, call: Call) -> Script:
        function, *first = _OPERATORS[call.op]
        used = inspect.getsource(function) + inspect.getsource(kernels.from_torch)
        sources = [inspect.getsource(each) for each in (*_HELPERS, function) if each.__name__ in used]
        setup = "\n\n".join([f"{_IMPORTS}\n\nmx.set_default_device(mx.{self._device})\n", *sources])
        leading = "".join(f"{each}, " for each in first)
        kernel = f"(lambda *args, **kwargs: from_torch({function.__name__}, {leading}*args, **kwargs))"
        return Script(setup, kernel)
