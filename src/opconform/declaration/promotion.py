"""torch's type promotion, and operators that take a Python number in the place of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from opconform.cases.canonical import canonical_tensor
from opconform.cases.model import Arguments, Shape, TensorSpec
from opconform.cases.vocabulary import DTYPE_SPELLINGS, DTYPES
from opconform.declaration.binding import Binder
from opconform.declaration.operator import Operator
from opconform.declaration.params import REQUIRED, Tensor

#: What each kind of Python number counts as.
_NUMBERS = {bool: "bool", int: "i64", float: "f32"}


def is_scalar(value: Any) -> bool:
    """Whether it is a Python number, as opposed to a tensor of any rank."""
    return type(value) in _NUMBERS


def dtype_name(operand: Any) -> str:
    """Of a Python number, or of a tensor that is described or real."""
    return _NUMBERS.get(type(operand)) or DTYPE_SPELLINGS[str(operand.dtype).removeprefix("torch.")]


def _category(dtype: str) -> int:
    return 2 if DTYPES[dtype].is_float else int(dtype != "bool")


def can_cast(source: str, target: str) -> bool:
    """Whether torch writes a result of one dtype into a tensor of the other, as it does in place."""
    return _category(source) <= _category(target)


def promote_types(first: str, second: str) -> str:
    """torch refuses to promote fp8. That is left to the reference, which gives its reason."""
    if first == second or _category(first) != _category(second):
        return max(first, second, key=_category)
    if DTYPES[first].size == DTYPES[second].size:  # neither holds the other
        return "f32" if DTYPES[first].is_float else "i16"
    return max(first, second, key=lambda dtype: DTYPES[dtype].size)


def result_type(*operands: Any) -> str:
    """The dtype in which torch combines tensors and Python numbers. An operand of None is left out.

    Tensors with dimensions outrank 0-d ones, and those outrank numbers. A lower rank counts only if it is of a higher
    category: bool, integer, floating point.
    """
    ranks: list[list[str]] = [[], [], []]
    for each in operands:
        if each is not None:
            ranks[2 if is_scalar(each) else int(not each.shape)].append(dtype_name(each))
    return max((reduce(promote_types, dtypes) for dtypes in ranks if dtypes), key=_category)


def floating(dtype: str) -> str:
    """The result of a function such as exp on this dtype."""
    return dtype if DTYPES[dtype].is_float else "f32"


def promoted(*names: str) -> Callable[[Arguments], str]:
    """The dtype of an `Output` to which these arguments are promoted. Each may also be a tuple of tensors."""

    def dtype(args: Arguments) -> str:
        given = (args[name] if isinstance(args[name], (tuple, list)) else (args[name],) for name in names)
        return result_type(*(each for members in given for each in members))

    return dtype


def scalar(value: Any) -> Any:
    """A reader that keeps 1, 1.0 and True apart, since they promote differently."""
    if not is_scalar(value):
        raise TypeError("a number, True or False")
    return value


class Operand(Tensor):
    """A tensor that broadcasts, or a Python number. Its operator must be a `Promoting`."""

    def __init__(self, axes: str, dtype: str | None = None, default: Any = REQUIRED) -> None:
        super().__init__(axes, dtype, default, broadcasts=True)
        self.read = self._read

    def _read(self, value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return canonical_tensor(value)
        if not is_scalar(value) and value is not self.default:
            raise TypeError("a tensor, such as f32[2,3], or a number")
        return value


def _without_numbers(args: Arguments, operands: list[str]) -> Arguments:
    numbers = [name for name in operands if is_scalar(args[name])]
    return {**args, **dict.fromkeys(numbers)} if numbers else args


class _OperandBinder(Binder):
    operands: list[str]

    def shapes(self, args: Arguments) -> dict[str, Shape]:
        return super().shapes(_without_numbers(args, self.operands))


class Promoting(Operator):
    """An operator with `Operand` parameters. A number has no axes, and sets no dtype variable.

    Give each further operand a variable of its own that is `SameAs` the first, so that the shrinker can even them out.
    """

    def __init__(self, name: str, **declaration: Any) -> None:
        super().__init__(name, **declaration)
        self._operands = [each for each, param in self.params.items() if isinstance(param, Operand)]
        self.binder = binder = _OperandBinder(self.params, self.patterns, self.axes)
        binder.operands = self._operands

    def dtype_of(self, variable: str, args: Arguments) -> str:
        """Where only a number has the first variable, the next operand stands in for it."""
        tensors = _without_numbers(args, self._operands)
        if variable == self.main_variable and tensors is not args:
            own = [name for name in self.tensor_params if self.variable_of(name) == variable]
            for name in (*own, *self._operands):
                if tensors[name] is not None:
                    return tensors[name].dtype
            return promoted(*self._operands)(args)
        return super().dtype_of(variable, tensors)
