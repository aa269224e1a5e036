"""The protocol that every backend follows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Call
from opconform.numerics.allowances import Allowances
from opconform.operators.invoke import Kernel, invoke, takes_out, torch_function

_NEVER_TWICE = itertools.count()


class Unsupported(NotImplementedError):
    """The backend has no such kernel. The message says why."""


class Fallback(Exception):
    """The device handed the call to the CPU.

    `once` means that the device says so only once in a process, so the worker must be replaced to hear it again.
    """

    def __init__(self, reason: str, *, once: bool = False) -> None:
        super().__init__(reason)
        self.once = once


@dataclass(frozen=True)
class Description:
    """What `run.json` records of a backend."""

    device: str
    versions: dict[str, str] = field(default_factory=dict)
    switches: dict[str, Any] = field(default_factory=dict)
    simulated: bool = False


@dataclass(frozen=True)
class Script:
    """How a stand-alone script reaches a backend. All three are Python source."""

    setup: str = ""  # statements that follow `import torch` and `import torch.nn.functional as F`
    function: str | None = None  # an expression for the kernel, with torch.nn.functional's signature; None is torch's
    format_cast: str | None = None  # an expression with {tensor} and {code}, where the backend has NPU formats


class Backend:
    """Places inputs, runs an operator, fetches results and describes itself. The defaults use torch on `device`.

    A constructor that finds its device or library missing raises `BackendUnavailable`.
    """

    device = torch.device("cpu")
    #: Lower precisions that this backend declares of itself, beside those that the user allows.
    declared = Allowances()
    #: Whether contiguous inputs may be views of a longer buffer that ends in poison.
    guards_contiguous = True
    #: Whether the device's tensors come from the host's allocator though it is not the CPU, as a simulator's do.
    allocates_on_host = False
    #: How many times over a case's tensors are held in host memory while it runs.
    host_copies = 1.0

    def describe(self) -> Description:
        return Description(str(self.device))

    def require(self, call: Call) -> None:
        """Raise `Unsupported` if it is plain, before any tensor is made, that there is no kernel for `call`."""

    @contextmanager
    def running(self, call: Call) -> Iterator[None]:
        """Surrounds placing, forward, backward and fetching. May raise `Fallback` or `Unsupported`."""
        yield

    def place(self, buffer: Tensor) -> Tensor:
        """A copy of a dense CPU tensor on the device. Strided views are built on the copy."""
        return buffer.to(self.device, copy=True)

    def cast(self, tensor: Tensor, npu_format: str) -> tuple[Tensor, str]:
        """A placed, contiguous tensor in an NPU format such as "nc1hwc0", and the format that it really has."""
        return tensor, "contiguous"

    def kernel(self, call: Call) -> Kernel:
        """The function to call, with the operator's torch.nn.functional signature."""
        return torch_function(call.op, call.args)

    def run(self, call: Call, arguments: dict[str, Any]) -> Any:
        """The operator's result. `arguments` is `call.args` with a placed tensor for each `TensorSpec`."""
        return invoke(self.kernel(call), call.op, arguments)

    def takes_out(self, call: Call) -> bool:
        """Otherwise a case with `out=` is unsupported. A subclass with its own `run` has to say so itself."""
        return type(self).run is Backend.run and takes_out(self.kernel(call))

    def synchronize(self) -> None:
        """Wait for the device, so that its errors surface in the case that caused them."""

    def is_sound(self) -> bool:
        """Whether the device still computes. It is asked after a call went badly, and may raise instead."""
        self.synchronize()
        if self.device.type == "cpu":
            return True
        values = torch.arange(16.0) + next(_NEVER_TWICE) % 1000  # stale memory must not hold the answer
        placed = self.place(values)
        doubled = placed + placed
        self.synchronize()
        return torch.equal(self.fetch(doubled), 2 * values)

    def compile_seconds(self, call: Call) -> float:
        """Extra time for a call's first run, where the device compiles out of the reach of `clock.untimed`."""
        return 0.0

    def free_memory(self) -> int | None:
        """The device's free bytes, if it can tell."""
        module: Any = getattr(torch, self.device.type, None)
        return module.mem_get_info(self.device)[0] if hasattr(module, "mem_get_info") else None

    def fetch(self, tensor: Tensor) -> Tensor:
        """The tensor's values on the CPU."""
        return tensor.detach().cpu()

    def script(self, call: Call) -> Script:
        return Script()
