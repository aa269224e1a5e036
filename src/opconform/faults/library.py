"""The register of faulty and of differently correct kernels."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.errors import UsageError, suggest
from opconform.ops.base import Operands
from opconform.ops.invoke import Kernel
from opconform.ops.registry import OPS
from opconform.specs import get_spec, select_operators
from opconform.specs.base import per_axis


class Invocation:
    """One call as a kernel of the library sees it. Each argument is an attribute, such as `call.input`."""

    def __init__(self, op: str, args: Arguments, memory: dict[Any, Any]) -> None:
        self.op = op
        self.args = args
        #: Lasts from call to call, for faults that keep state.
        self.memory = memory

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["args"][name]
        except KeyError:
            raise AttributeError(name) from None

    def each(self, name: str, rank: int) -> tuple[Any, ...]:
        """A per-axis argument, spelled out."""
        return per_axis(self.args[name], rank)

    def npu_format(self, name: str = "input") -> str | None:
        """The NPU format that the case gave a tensor argument, such as "nc1hwc0"."""
        return getattr(self.args[name], "npu_format_name", None)

    def wide(self, **changes: Any) -> Any:
        """The right result in float64, with some arguments changed. Differentiable."""
        args = {name: _widened(value) for name, value in {**self.args, **changes}.items()}
        result = OPS[self.op].reference(args)
        # As with the arguments, this keeps a strided gradient from torch's backward kernels.
        return (_widened(result[0]), result[1]) if isinstance(result, tuple) else _widened(result)

    def correct(self, **changes: Any) -> Any:
        """The right result, rounded once to the input's dtype, with some arguments changed. Differentiable."""
        result, dtype = self.wide(**changes), next(iter(self.args.values())).dtype
        return (result[0].to(dtype), result[1]) if isinstance(result, tuple) else result.to(dtype)


def tagged(tensor: Tensor, code: int) -> Tensor:
    """`tensor`, marked as being in the NPU format with this code."""
    vars(tensor)["npu_format_name"] = next(name for name, each in NPU_FORMATS.items() if each == code)
    return tensor


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float64 if value.is_floating_point() else value.dtype
    # A flat copy in between makes the strides, and those of the gradient, the ordinary ones.
    return value.to(dtype).contiguous().view(-1).view(value.shape)


Implementation = Callable[[Invocation], Any]


@dataclass(frozen=True)
class Variant:
    """A kernel of the library. An alternative is correct; a fault is wrong on its `witness` case at least."""

    name: str
    summary: str
    ops: tuple[str, ...]
    implementation: Implementation
    kind: str = "alternative"
    witness: str | None = None
    source: str | None = None

    def kernels(self) -> dict[str, Kernel]:
        """Functions with torch.nn.functional's signatures, sharing a fresh memory."""
        memory: dict[Any, Any] = {}
        return {op: _as_kernel(op, self.implementation, memory) for op in self.ops}


def _as_kernel(op: str, implementation: Implementation, memory: dict[Any, Any]) -> Kernel:
    def kernel(*positional: Any, **keywords: Any) -> Any:
        args = get_spec(op).bind(positional, keywords)
        OPS[op].check(Operands(args))  # in float64 every dtype would do
        return implementation(Invocation(op, args, memory))

    return kernel


def correct_kernel(op: str) -> Kernel:
    """What every fault of `op` becomes once it is fixed."""
    return _as_kernel(op, Invocation.correct, {})


_VARIANTS: dict[str, Variant] = {}


def _register(ops: tuple[str, ...], **details: Any) -> Callable[[Implementation], Implementation]:
    def register(function: Implementation) -> Implementation:
        name = function.__name__.replace("_", "-")
        if name in _VARIANTS:
            raise ValueError(f"two kernels of the library are named {name}")
        summary = " ".join((function.__doc__ or "").split("\n\n")[0].split())
        _VARIANTS[name] = Variant(name, summary, tuple(sorted(select_operators(ops))), function, **details)
        return function

    return register


def fault(*ops: str, kind: str, witness: str, source: str | None = None) -> Callable[[Implementation], Implementation]:
    """Registers a faulty kernel for `ops` (names or globs). Its docstring says what is wrong.

    `witness` is a case line that shows the fault, and `source` the public report that it is modelled on.
    """
    return _register(ops, kind=kind, witness=witness, source=source)


def alternative(*ops: str) -> Callable[[Implementation], Implementation]:
    """Registers a correct kernel for `ops` that takes another way than torch's."""
    return _register(ops)


def _load(package: str) -> list[Variant]:
    root = importlib.import_module(f"opconform.faults.{package}")
    for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}."):
        importlib.import_module(module.name)
    found = [variant for variant in _VARIANTS.values() if variant.implementation.__module__.startswith(root.__name__)]
    return sorted(found, key=lambda variant: variant.name)


def faults() -> list[Variant]:
    return _load("broken")


def alternatives() -> list[Variant]:
    return _load("alternatives")


def get_variant(name: str) -> Variant:
    known = {variant.name: variant for variant in (*faults(), *alternatives())}
    key = name.lower().replace("_", "-")
    if key not in known:
        advice = suggest(key, known)
        advice = advice if advice.startswith("did") else "`opconform selftest --list` names them all"
        raise UsageError(f"the library has no kernel named {name!r}; {advice}")
    return known[key]
