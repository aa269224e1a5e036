"""The kinds of parameter that an operator can have, and its results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from opconform.cases.canonical import is_int
from opconform.cases.model import Arguments, Fill
from opconform.declaration import readers
from opconform.declaration.readers import Reader

REQUIRED: Any = ...


class Param:
    """Any parameter. `read` checks an argument, and `choices` are values that suites try beside the default.

    A parameter whose default is None takes None too. The shrinker lowers whole numbers as far as `least`.
    """

    def __init__(self, read: Reader, default: Any = REQUIRED, choices: Sequence[Any] = (), *, least: int = 1) -> None:
        self.read = readers.optional(read) if default is None else read
        self.default, self.choices, self.least = (
            default,
            tuple(choices if isinstance(choices, Iterable) else [choices]),
            least,
        )


class Number(Param):
    def __init__(self, default: Any = REQUIRED, choices: Sequence[float] = ()) -> None:
        super().__init__(readers.number, default, choices)


class Integer(Param):
    def __init__(self, default: Any = REQUIRED, choices: Sequence[int] = (), *, least: int = 1) -> None:
        super().__init__(readers.integer, default, choices, least=least)


class Flag(Param):
    """With a default of None, as torch has for some, None means False."""

    def __init__(self, default: bool | None = False) -> None:
        super().__init__(readers.flag, default, (not default,))


class Choice(Param):
    """The name of a mode. `choices` go from the simplest to the most unusual."""

    def __init__(self, choices: Sequence[str], default: Any = REQUIRED) -> None:
        super().__init__(readers.text, default, choices)


class DtypeArgument(Param):
    """A dtype as an argument. It sets a dtype variable, which must be a `SameAs` if the argument may be None."""

    def __init__(self, variable: str, choices: Sequence[str], default: Any = None) -> None:
        super().__init__(readers.dtype, default, choices)
        self.variable = variable


class Dim(Param):
    """The position of an axis in the first tensor that has it. It may count from the end."""

    def __init__(self, axis: str, default: Any = REQUIRED) -> None:
        super().__init__(readers.integer, default, least=0)
        self.axis = axis


class Shaped(Param):
    """A parameter that has a size for each of its axes."""

    def __init__(self, read: Reader, axes: str, default: Any) -> None:
        super().__init__(read, default)
        self.axes = axes


class Size(Shaped):
    """A whole number that is the size of an axis, and changes with it."""

    def __init__(self, axis: str, default: Any = REQUIRED) -> None:
        super().__init__(readers.integer, axis, default)


class Sizes(Shaped):
    """A tuple of the sizes of these axes, which changes with them. With `lenient`, one number is a tuple of one."""

    def __init__(self, axes: str, default: Any = REQUIRED, *, lenient: bool = False) -> None:
        def read(value: Any) -> tuple[int, ...]:
            return (value,) if lenient and is_int(value) else readers.integers(value)

        super().__init__(read, axes, default)


class Tensor(Shaped):
    """A tensor of values. The reference gets it in float64 if it is floating point, and `grad` differentiates by it.

    `dtype` is a dtype variable, by default the first, or a dtype. A tensor that `broadcasts` may lack leading axes and
    have size 1 on any. Suites give a tensor with a `fill`, such as `Fill("uniform", (0.5, 2))`, no other data.
    """

    def __init__(
        self,
        axes: str,
        dtype: str | None = None,
        default: Any = REQUIRED,
        *,
        broadcasts: bool = False,
        fill: Fill | None = None,
        differentiable: bool = True,
    ) -> None:
        super().__init__(readers.tensor, axes, default)
        self.dtype, self.broadcasts, self.fill, self.differentiable = dtype, broadcasts, fill, differentiable


class Tensors(Tensor):
    """A tuple of tensors. Each has its own size along the axis `apart`, if one is named."""

    def __init__(self, axes: str, dtype: str | None = None, *, apart: str | None = None) -> None:
        super().__init__(axes, dtype)
        self.read, self.apart = readers.tensors, apart


class Index(Tensor):
    """Positions along the axis `into`. Generated and shrunk cases keep them within it."""

    def __init__(self, axes: str, into: str, dtype: str = "i64", default: Any = REQUIRED) -> None:
        super().__init__(axes, dtype, default, differentiable=False)
        self.into = into


class Mask(Tensor):
    """A tensor that selects, and has no gradient."""

    def __init__(self, axes: str, dtype: str = "bool", default: Any = REQUIRED, *, broadcasts: bool = False) -> None:
        super().__init__(axes, dtype, default, broadcasts=broadcasts, differentiable=False)


@dataclass(frozen=True)
class Output:
    """One result. A floating-point one takes an incoming gradient in `grad`, unless it is not `differentiable`."""

    axes: str
    #: A dtype variable, by default the first; or a dtype; or a function of the arguments that gives one.
    dtype: str | Callable[[Arguments], str] | None = None
    #: The parameter that must be true, or given, for this result to exist.
    when: str | None = None
    differentiable: bool = True
    #: The tensor argument that the kernel writes this result into, instead of returning it.
    updates: str | None = None
