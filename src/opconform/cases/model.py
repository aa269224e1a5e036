"""A case and its parts. Each prints as the case line that reads back to it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opconform.cases.names import direction_name, incoming_name, member_name, second_name
from opconform.cases.vocabulary import DTYPES
from opconform.lazy import lazy

Shape = tuple[int, ...]
Arguments = dict[str, Any]


def literal(value: object) -> str:
    """`value` as a case line spells it."""
    if isinstance(value, tuple):
        return f"({','.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    return repr(value) if isinstance(value, str) else str(value)


@dataclass(frozen=True)
class DtypeName:
    """A dtype as an argument. A kernel gets the torch dtype."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Fill:
    """How a tensor's values are drawn."""

    kind: str
    args: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}({','.join(map(literal, self.args))})"


@dataclass(frozen=True)
class TensorSpec:
    """A tensor to be made. `layout_of` takes its `layout` apart, and a `fill` of None is the default."""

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
            parts.append(self.layout.replace("strides", f"strides({','.join(map(str, self.strides))})"))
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
    #: Asks for second derivatives too. Its layout and fill are those of the directions.
    second: Grad | None = None


class ResultSpec(NamedTuple):
    """What one result of a call must look like."""

    dtype: str
    #: None where the arguments imply none; the CPU then has the last word.
    shape: Shape | None
    differentiable: bool
    #: The argument that the kernel must write it into, if any.
    written_to: str | None = None
    #: False for a result that the kernel only writes, such as a running mean.
    returned: bool = True
    #: A second dtype that is right too.
    or_dtype: str | None = None


@dataclass(frozen=True)
class Call:
    """One call of an operator. Make one with `opconform.declaration.calls.make_call`, which keeps it canonical."""

    text: str
    op: str = field(compare=False)
    #: Every parameter in order, defaults included. Only `out` is left out unless it is given.
    args: Arguments = field(compare=False)
    #: The tensors among `args`. Those of a tuple are named like "tensors[0]".
    tensors: dict[str, TensorSpec] = field(compare=False)
    #: The first result's. None where the arguments imply none; the CPU then has the last word.
    output_shape: Shape | None = field(compare=False)
    grad: Grad | None = field(compare=False, default=None)
    rejects: bool = field(compare=False, default=False)
    repeat: int = field(compare=False, default=1)
    #: In the order in which the kernel returns them.
    results: dict[str, ResultSpec] = field(compare=False, default_factory=dict)
    #: The dtype by which the call is counted: that of the operator's first dtype variable.
    dtype: str = field(compare=False, default="")
    #: The tensors whose gradients are asked for.
    differentiated: tuple[str, ...] = field(compare=False, default=())

    @property
    def input(self) -> TensorSpec:
        """The first tensor."""
        return next(iter(self.tensors.values()))

    @property
    def is_second_order(self) -> bool:
        return self.grad is not None and self.grad.second is not None

    @lazy
    def written(self) -> dict[str, str]:
        """For each argument that the kernel must write, the result that goes there."""
        return {each.written_to: name for name, each in self.results.items() if each.written_to}

    @lazy
    def incoming(self) -> dict[str, str]:
        """For each result that the backward pass starts from, the name of its incoming gradient."""
        if self.grad is None or self.output_shape is None:
            return {}
        return {name: incoming_name(name) for name, each in self.results.items() if each.differentiable}

    @lazy
    def all_tensors(self) -> dict[str, TensorSpec]:
        """The arguments, the incoming gradients and the directions. Of each kind, the first has the line's layout."""
        if self.grad is None or self.output_shape is None:
            return self.tensors
        tensors = dict(self.tensors)
        for position, (result, name) in enumerate(self.incoming.items()):
            like = self.results[result]
            tensors[name] = _cotangent(self.grad, like.dtype, like.shape or (), first=position == 0)
        if self.grad.second is not None:
            for position, name in enumerate(self.differentiated):
                dtype, shape = tensors[name].dtype, tensors[name].shape
                tensors[direction_name(name)] = _cotangent(self.grad.second, dtype, shape, first=position == 0)
        return tensors

    @property
    def derivatives(self) -> tuple[str, ...]:
        """The names of the first and second derivatives that are judged."""
        if not self.is_second_order:
            return self.differentiated
        return (*self.differentiated, *map(second_name, (*self.differentiated, *self.incoming.values())))

    def __str__(self) -> str:
        return self.text


def _cotangent(grad: Grad, dtype: str, shape: Shape, *, first: bool) -> TensorSpec:
    if first:
        return TensorSpec(dtype, shape, grad.layout, grad.fill, grad.strides)
    return TensorSpec(dtype, shape, fill=grad.fill)


def tensors_among(args: Arguments, kind: type = TensorSpec) -> dict[str, Any]:
    """The arguments of this type, and the members of tuples of them, by name."""
    found = {}
    for name, value in args.items():
        if value is None or type(value) is int:  # the commonest, and torch's test for a tensor is slow
            continue
        if isinstance(value, kind):
            found[name] = value
        elif isinstance(value, (tuple, list)) and value and isinstance(value[0], kind):
            found.update({member_name(name, position): each for position, each in enumerate(value)})
    return found


def with_tensors(args: Arguments, tensors: Mapping[str, Any]) -> Arguments:
    """`args` with these values in the places that `tensors_among` names."""
    changed = dict(args)
    for name, value in tensors.items():
        if name.endswith("]"):
            parameter, _, position = name[:-1].partition("[")
            members = list(changed[parameter])
            members[int(position)] = value
            changed[parameter] = tuple(members)
        else:
            changed[name] = value
    return changed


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
