"""What is known of an operator without torch: its parameters, its output's shape, and what it costs."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opconform.cases.canonical import canonical_tensor, is_int, is_number, plain_number
from opconform.cases.geometry import restride
from opconform.cases.model import Arguments, Call, Shape, TensorSpec, literal
from opconform.errors import CaseError, suggest

REQUIRED: Any = ...

#: Checks an argument and returns its one spelling. Its error continues the sentence "NAME must be ...".
Reader = Callable[[Any], Any]


@dataclass(frozen=True)
class Param:
    name: str
    read: Reader
    default: Any = REQUIRED


class Spec:
    """An operator's signature. Its reference and bound are in `opconform.ops`."""

    #: For each argument that names a mode, its values, the simplest first.
    modes: Mapping[str, Sequence[str]] = {}
    #: Arguments that `extents` spells out under other names.
    sizing: Sequence[str] = ()

    def __init__(self, name: str, family: str, params: Sequence[Param]) -> None:
        self.name = name
        self.family = family
        self.params = tuple(params)
        #: Operators of one kin differ in rank or in name only, so they often share a fault.
        self.kin = re.sub(r"[123]d$", "", name)

    def bind(self, positional: Sequence[Any], keywords: Arguments) -> Arguments:
        """Every parameter's value, in order, as Python would bind them. The values are not checked."""
        names = [param.name for param in self.params]
        if len(positional) > len(names):
            raise CaseError(f"{self.name} takes at most {len(names)} arguments: {', '.join(names)}")
        given = dict(zip(names, positional))
        for name, value in keywords.items():
            if name not in names:
                raise CaseError(f"{self.name} has no parameter {name!r}; {suggest(name, names)}")
            if name in given:
                raise CaseError(f"{self.name} got {name} twice")
            given[name] = value
        for param in self.params:
            if param.default is REQUIRED and param.name not in given:
                raise CaseError(f"{self.name} needs {param.name}; its parameters are {', '.join(names)}")
        return {param.name: given.get(param.name, param.default) for param in self.params}

    def canonical(self, args: Arguments) -> Arguments:
        """Bound arguments, checked, each in its one spelling."""
        checked = {}
        for param in self.params:
            value = args[param.name]
            try:
                checked[param.name] = value if value is param.default else param.read(value)
            except TypeError as wanted:
                raise CaseError(f"{self.name}: {param.name} must be {wanted}, not {literal(value)}") from None
        self.drop_redundant(checked)
        return checked

    def drop_redundant(self, args: Arguments) -> None:
        """Reset arguments that only spell out what their default means."""

    def output_shape(self, args: Arguments) -> Shape | None:
        """None where the arguments do not fit together. `args` may hold tensors: only `.shape` is read."""
        raise NotImplementedError

    def terms(self, args: Arguments) -> int:
        """About how many inputs each output depends on. Only asked where there is an output shape."""
        return 1

    def independent_axes(self, args: Arguments) -> int:
        """How many leading axes of the input can be cut, each piece giving the same piece of the output."""
        return 0

    def dimensions(self, args: Arguments) -> dict[str, list[tuple[str, int]]]:
        """Each size that can change by itself, with the tensors' axes that have it.

        By default, axes of equal size above 1 are taken to be one size.
        """
        found: dict[object, list[tuple[str, int]]] = {}
        for name, value in args.items():
            for axis, size in enumerate(value.shape if isinstance(value, TensorSpec) else ()):
                found.setdefault(size if size > 1 else (name, axis), []).append((name, axis))
        return {f"{places[0][0]} dimension {places[0][1]}": places for places in found.values()}

    def extents(self, args: Arguments) -> dict[str, int]:
        """The sizes that the shrinker may change, by name."""
        return {label: args[places[0][0]].shape[places[0][1]] for label, places in self.dimensions(args).items()}

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        """`args` with these values for all of its extents."""
        shapes = {name: list(value.shape) for name, value in args.items() if isinstance(value, TensorSpec)}
        for label, places in self.dimensions(args).items():
            for name, axis in places:
                shapes[name][axis] = extents[label]
        return reshaped(args, **shapes)

    def pieces(self, call: Call) -> int:
        """The most blocks that the reference can be cut into."""
        return math.prod(call.input.shape[: self.independent_axes(call.args)])

    def scratch(self, args: Arguments) -> float:
        """Extra numbers that the reference holds for each output."""
        return 0


def reshaped(args: Arguments, **shapes: Sequence[int]) -> Arguments:
    """`args` with new shapes for those of these tensors that it has. Explicit strides keep their order and gaps."""
    changed = dict(args)
    for name, shape in shapes.items():
        if (old := args[name]) is not None and tuple(shape) != old.shape:
            changed[name] = replace(
                old, shape=tuple(shape), strides=old.strides and restride(old.shape, old.strides, shape)
            )
    return changed


def axis_names(total: int, spatial: int) -> list[str]:
    """For a tensor of rank `total` whose last axes are spatial."""
    spatial = max(min(spatial, 3, total), 0)
    leading = ["batch", "channels"][max(2 - total + spatial, 0) :]
    outer = [f"dimension {axis}" for axis in range(total - spatial - len(leading))]
    return [*outer, *leading, *("depth", "height", "width")[3 - spatial :]]


def input_dimensions(args: Arguments, spatial: int) -> dict[str, list[tuple[str, int]]]:
    return {label: [("input", axis)] for axis, label in enumerate(axis_names(len(args["input"].shape), spatial))}


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """A canonical per-axis argument, spelled out."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value,) * rank


def collapse(values: Any, rank: int) -> Any:
    """(2,2) as 2, if it has the right length."""
    if isinstance(values, tuple) and len(values) == rank and len(set(values)) == 1 and values[0] is not None:
        return values[0]
    return values


def tensor(value: Any) -> TensorSpec:
    if not isinstance(value, TensorSpec):
        raise TypeError("a tensor, such as f32[2,3,8,8]")
    return canonical_tensor(value)


def integer(value: Any) -> int:
    if not is_int(value):
        raise TypeError("a whole number")
    return value


def number(value: Any) -> float:
    if not is_number(value):
        raise TypeError("a number")
    return plain_number(value)


def flag(value: Any) -> bool:
    if type(value) not in (bool, int) or value not in (0, 1):
        raise TypeError("True or False")
    return bool(value)


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name in quotes")
    return value


def integers(value: Any) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list)) or not all(map(is_int, value)):
        raise TypeError("a tuple of whole numbers")
    return tuple(value)


def axes(rank: int) -> Reader:
    """One whole number for all of `rank` axes, or one for each."""

    def read(value: Any) -> Any:
        if is_int(value):
            return value
        if not isinstance(value, (tuple, list)) or not all(map(is_int, value)):
            raise TypeError(f"a whole number, or a tuple of {rank}")
        return value[0] if len(value) == 1 else collapse(tuple(value), rank)

    return read


def optional(read: Reader) -> Reader:
    return lambda value: None if value is None else read(value)


def window_count(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool = False) -> int:
    """How many windows fit along one axis. In ceil mode the last one must start before the end padding."""
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    count = (math.ceil(room / stride) if ceil_mode else room // stride) + 1
    return count - 1 if ceil_mode and (count - 1) * stride >= size + padding else count
