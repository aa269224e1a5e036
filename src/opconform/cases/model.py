"""A case and its parts. Each prints as the case line that reads back to it."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any

from opconform.cases.vocabulary import DTYPES

Shape = tuple[int, ...]
Arguments = dict[str, Any]

#: The name under which a call's incoming gradient stands among its tensors.
GRADIENT = "gradient"


def literal(value: object) -> str:
    """`value` as a case line spells it."""
    if isinstance(value, tuple):
        return f"({','.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    return repr(value) if isinstance(value, str) else str(value)


@dataclass(frozen=True)
class Fill:
    """How a tensor's values are drawn."""

    kind: str
    args: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}({','.join(map(literal, self.args))})"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor to be made. `layout` is a layout, an NPU format or "strides"; a `fill` of None is the default."""

    dtype: str
    shape: Shape
    layout: str = "contiguous"
    fill: Fill | None = None
    strides: Shape | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return DTYPES[self.dtype].is_float

    def modifiers(self) -> list[str]:
        """The layout and the fill as text, where they are not the defaults."""
        parts = []
        if self.strides is not None:
            parts.append(f"strides({','.join(map(str, self.strides))})")
        elif self.layout != "contiguous":
            parts.append(self.layout)
        if self.fill is not None:
            parts.append(str(self.fill))
        return parts

    def __str__(self) -> str:
        return ".".join([f"{self.dtype}[{','.join(map(str, self.shape)) or '()'}]", *self.modifiers()])


@dataclass(frozen=True)
class Grad:
    """Asks for the backward pass: the incoming gradient's layout and fill, and the tensors to differentiate by.

    A `wrt` of None means every floating-point tensor.
    """

    layout: str = "contiguous"
    fill: Fill | None = None
    strides: Shape | None = None
    wrt: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Call:
    """One call of an operator. Make one with `opconform.specs.make_call`, which keeps it canonical."""

    text: str
    op: str = field(compare=False)
    #: Every parameter in order, defaults included.
    args: Arguments = field(compare=False)
    #: The tensors among `args`.
    tensors: dict[str, TensorSpec] = field(compare=False)
    #: None where the arguments imply none; the CPU then has the last word.
    output_shape: Shape | None = field(compare=False)
    grad: Grad | None = field(compare=False, default=None)
    rejects: bool = field(compare=False, default=False)
    repeat: int = field(compare=False, default=1)

    @property
    def input(self) -> TensorSpec:
        """The first tensor, whose dtype the output takes."""
        return next(iter(self.tensors.values()))

    @property
    def differentiated(self) -> tuple[str, ...]:
        if self.grad is None:
            return ()
        return self.grad.wrt or tuple(name for name, tensor in self.tensors.items() if tensor.is_float)

    @property
    def all_tensors(self) -> dict[str, TensorSpec]:
        """The arguments and the incoming gradient."""
        if self.grad is None or self.output_shape is None:
            return self.tensors
        grad = self.grad
        gradient = TensorSpec(self.input.dtype, self.output_shape, grad.layout, grad.fill, grad.strides)
        return {**self.tensors, GRADIENT: gradient}

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Case:
    """Calls that run in order, in one process. Most cases have one."""

    calls: tuple[Call, ...]

    @property
    def id(self) -> str:
        return "; ".join(call.text for call in self.calls)

    @property
    def last(self) -> Call:
        """The call by which the case is counted."""
        return self.calls[-1]

    def __str__(self) -> str:
        return self.id


def short_hash(case_id: str) -> str:
    """Stands for a case where its line cannot: in file names and in `pytest -k`."""
    return hashlib.blake2b(case_id.encode(errors="replace"), digest_size=4).hexdigest()
