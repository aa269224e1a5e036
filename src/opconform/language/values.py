"""Gives a case line's syntax tree its meaning. Only the node types handled here exist in the language."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from opconform.cases.canonical import is_int, is_number
from opconform.cases.layouts import OFFSET, PERMUTED, Layout, layout_of
from opconform.cases.model import Call, DtypeName, Fill, Grad, TensorSpec, literal
from opconform.cases.vocabulary import DTYPE_SPELLINGS, FILLS, LAYOUTS, NPU_FORMATS
from opconform.declaration.calls import make_call
from opconform.declaration.registry import OPERATORS, get_operator
from opconform.errors import CaseError, suggest

MAX_INTEGER = 2**63
MAX_TUPLE = 10_000

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_NUMBERS = {"nan": math.nan, "inf": math.inf}
_WRAPPERS = ("grad", "rejects", "repeat")
_MODIFIERS = (*LAYOUTS, *NPU_FORMATS, "strides", PERMUTED, *FILLS)
_FILL_PARAMETERS = {"uniform": ("lo", "hi"), "ints": ("lo", "hi"), "normal": ("mean", "std")}


@dataclass(frozen=True)
class Word:
    """A bare name of the language: a dtype, a layout, a fill or an operator."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Modifiers:
    """A layout and a fill that belong to no tensor yet. None is "not given"."""

    layout: str | None = None
    fill: Fill | None = None
    strides: tuple[int, ...] | None = None


class Evaluator:
    """`names` holds the grid's variables; `folder` is what the paths in data() are relative to."""

    def __init__(self, folder: Path | None = None) -> None:
        self.names: dict[str, Any] = {}
        self.folder = folder

    def value(self, node: ast.expr) -> Any:
        handler = _HANDLERS.get(type(node))
        if handler is None:
            raise _not_in_language(node)
        return handler(self, node)

    def call(self, node: ast.expr) -> Call:
        """An operator's call, inside any of grad(), rejects() and repeat()."""
        options: dict[str, Any] = {}
        while (name := self._callee(node)) in _WRAPPERS:
            assert isinstance(node, ast.Call)
            outer = options.get(name)
            is_second_grad = isinstance(outer, Grad) and outer.second is None
            if (name in options and not is_second_grad) or not node.args:
                often = "once or twice" if name == "grad" else "once"
                raise CaseError(f"{name}() goes {often} around a call, as in {name}(pad(f32[2,3], (1,1)))")
            options[name] = self._wrapper(name, self._items(node.args[1:]), self._keywords(node))
            if is_second_grad:
                options[name] = replace(options[name], second=outer)
            node = node.args[0]
        assert isinstance(node, ast.Call)
        args = get_operator(name).bind(self._items(node.args), self._keywords(node))
        return make_call(name, {key: _as_argument(value) for key, value in args.items()}, **options)

    def _callee(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
            raise CaseError(f"{_quoted(node)} is not a call of an operator, such as max_pool2d(f32[1,2,6,6], 2)")
        return str(self.names.get(node.func.id, node.func.id))

    def _wrapper(self, name: str, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if name == "rejects":
            if positional or keywords:
                raise CaseError("rejects() takes one call and nothing else")
            return True
        if name == "repeat":
            if keywords or len(positional) != 1 or not is_int(positional[0]):
                raise CaseError("repeat() takes a call and a count, as in repeat(pad(f32[2,3], (1,1)), 20)")
            return positional[0]
        wrt = keywords.pop("wrt", None)
        if keywords:
            raise CaseError(f"grad() has no parameter {next(iter(keywords))!r}; it takes a layout, a fill and wrt=")
        given = Modifiers()
        for value in positional:
            given = _merge(given, _as_modifiers(value))
        names = None if wrt is None else tuple(map(str, wrt if isinstance(wrt, tuple) else (wrt,)))
        return Grad(given.layout or "contiguous", given.fill, given.strides, names)

    def _items(self, nodes: list[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += _as_tuple(self.value(node.value))
            else:
                items.append(self.value(node))
        return _within_limits(tuple(items))

    def _keywords(self, node: ast.Call) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            if keyword.arg is None:
                raise CaseError("** is not part of a case line; name each argument")
            if keyword.arg in keywords:
                raise CaseError(f"{keyword.arg} is given twice")
            keywords[keyword.arg] = self.value(keyword.value)
        return keywords

    def _constant(self, node: ast.Constant) -> Any:
        if node.value is not None and type(node.value) not in (int, float, bool, str):
            raise _not_in_language(node)
        return _within_limits(node.value)

    def _name(self, node: ast.Name) -> Any:
        name, lower = node.id, node.id.lower()
        if name in self.names:
            return self.names[name]
        if lower in DTYPE_SPELLINGS:
            return Word(DTYPE_SPELLINGS[lower])
        if lower in _NUMBERS:
            return _NUMBERS[lower]
        if name in OPERATORS:
            return Word(name)
        if lower in _MODIFIERS:
            return Word(lower)
        if lower in ("true", "false", "none"):
            raise CaseError(f"unknown name {name!r}; did you mean {lower.title()}?")
        advice = suggest(name, [*self.names, *DTYPE_SPELLINGS, *_MODIFIERS, *_NUMBERS])
        advice = advice if advice.startswith("did") else f"text goes in quotes, as in '{name}'"
        raise CaseError(f"unknown name {name!r}; {advice}")

    def _tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return self._items(node.elts)

    def _subscript(self, node: ast.Subscript) -> Any:
        base, index = self.value(node.value), self.value(node.slice)
        if isinstance(base, Word) and base.name in DTYPE_SPELLINGS:
            return TensorSpec(base.name, index if isinstance(index, tuple) else (index,))
        if isinstance(base, tuple) and is_int(index) and -len(base) <= index < len(base):
            return base[index]
        raise CaseError(f"{_quoted(node)} is not a tensor; write a dtype and a shape, as in f32[2,3]")

    def _attribute(self, node: ast.Attribute) -> Any:
        return self._modified(node, _as_modifiers(self._modifier_name(node.attr)))

    def _modifier_name(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        if name.lower() not in _MODIFIERS:
            raise CaseError(f"unknown layout or fill {name!r}; {suggest(name, _MODIFIERS)}")
        return Word(name.lower())

    def _modified(self, node: ast.Attribute, added: Modifiers) -> Any:
        base = self.value(node.value)
        if not isinstance(base, TensorSpec):
            return _merge(_as_modifiers(base), added)
        # A contiguous tensor does not show whether it was told so; its syntax does.
        spelled_out = isinstance(node.value, ast.Attribute) and node.value.attr == "contiguous"
        layout = base.layout if spelled_out or base.layout != "contiguous" else None
        both = _merge(Modifiers(layout, base.fill, base.strides), added)
        return replace(base, layout=both.layout or "contiguous", fill=both.fill, strides=both.strides)

    def _function(self, node: ast.Call) -> Any:
        function = node.func
        if not isinstance(function, (ast.Name, ast.Attribute)):
            raise _not_in_language(node)
        name = function.id if isinstance(function, ast.Name) else function.attr
        if name == "range":
            return _range(self._items(node.args))
        word = str(self._modifier_name(name))
        added = self._modifier(word, self._items(node.args), self._keywords(node))
        return self._modified(function, added) if isinstance(function, ast.Attribute) else added

    def _modifier(self, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Modifiers:
        for parameter in _FILL_PARAMETERS.get(name, ())[len(args) :]:
            if parameter in keywords:
                args += (keywords.pop(parameter),)
        if keywords:
            raise CaseError(f"{name}() has no parameter {next(iter(keywords))!r}; give its numbers in order")
        if len(args) == 1 and isinstance(args[0], tuple):
            args = args[0]
        if name == "strides":
            return Modifiers("strides", strides=args)
        if name == PERMUTED:
            if not all(map(is_int, args)):
                raise CaseError("permuted() takes the dimensions in their order in memory, as in permuted(0,2,1)")
            return Modifiers(str(Layout(PERMUTED, args)))
        if name == "data" and len(args) == 1 and isinstance(args[0], str):
            args = (str(((self.folder or Path()) / args[0]).absolute()),)
        if name in FILLS:
            return Modifiers(fill=Fill(name, args))
        if args:
            raise CaseError(f"{name} takes no arguments")
        return _as_modifiers(Word(name))

    def _unary(self, node: ast.UnaryOp) -> Any:
        value = self.value(node.operand)
        if isinstance(node.op, ast.Not):
            return not value
        if isinstance(node.op, ast.Invert) or not is_number(value):
            raise _not_in_language(node)
        return -value if isinstance(node.op, ast.USub) else value

    def _binary(self, node: ast.BinOp) -> Any:
        left, right, kind = self.value(node.left), self.value(node.right), type(node.op)
        if isinstance(left, tuple) and kind is ast.Add and isinstance(right, tuple):
            return _within_limits(left + right)
        if isinstance(left, tuple) and kind is ast.Mult and is_int(right):
            return _within_limits(left * min(max(right, 0), MAX_TUPLE // max(len(left), 1) + 1))
        if kind not in _ARITHMETIC or not is_number(left) or not is_number(right):
            raise _not_in_language(node)
        if kind is ast.Pow and (abs(right) > 1100 or not is_int(right)):
            raise CaseError(f"the exponent in {_quoted(node)} must be a whole number within the limit of 1100")
        try:
            return _within_limits(_ARITHMETIC[kind](left, right))
        except ArithmeticError as error:
            raise CaseError(f"cannot work out {_quoted(node)}: {error}") from None

    def _comparison(self, node: ast.Compare) -> bool:
        values = self._items([node.left, *node.comparators])
        try:
            return all(_COMPARISONS[type(op)](a, b) for op, a, b in zip(node.ops, values, values[1:]))
        except (TypeError, KeyError):
            raise CaseError(f"cannot compare {_quoted(node)}") from None

    def _boolean(self, node: ast.BoolOp) -> bool:
        return (all if isinstance(node.op, ast.And) else any)(self.value(value) for value in node.values)

    def _conditional(self, node: ast.IfExp) -> Any:
        return self.value(node.body if self.value(node.test) else node.orelse)


_HANDLERS: dict[type, Callable[[Evaluator, Any], Any]] = {
    ast.Constant: Evaluator._constant,
    ast.Name: Evaluator._name,
    ast.Tuple: Evaluator._tuple,
    ast.List: Evaluator._tuple,
    ast.Subscript: Evaluator._subscript,
    ast.Attribute: Evaluator._attribute,
    ast.Call: Evaluator._function,
    ast.UnaryOp: Evaluator._unary,
    ast.BinOp: Evaluator._binary,
    ast.Compare: Evaluator._comparison,
    ast.BoolOp: Evaluator._boolean,
    ast.IfExp: Evaluator._conditional,
}


def _quoted(node: ast.expr) -> str:
    text = ast.unparse(node)
    return f"`{text if len(text) <= 60 else text[:57] + '...'}`"


def _not_in_language(node: ast.expr) -> CaseError:
    return CaseError(f"{_quoted(node)} is not part of a case line; use numbers, tuples, quoted names and tensors")


def _within_limits(value: Any) -> Any:
    if is_int(value) and abs(value) > MAX_INTEGER:
        raise CaseError("a whole number is past the limit of 2^63; write a larger one as a float, like 1e20")
    if isinstance(value, tuple) and len(value) > MAX_TUPLE:
        raise CaseError(f"a tuple is past the limit of {MAX_TUPLE} items")
    return value


def _range(args: tuple[Any, ...]) -> range:
    if not 1 <= len(args) <= 3 or not all(map(is_int, args)) or args[2:] == (0,):
        raise CaseError("range() takes one to three whole numbers, and a step other than 0")
    return range(*args)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    if not isinstance(value, (tuple, range)):
        raise CaseError(f"* needs a tuple, not {literal(value)}")
    return _within_limits(tuple(value[: MAX_TUPLE + 1]))


def _as_argument(value: Any) -> Any:
    return DtypeName(value.name) if isinstance(value, Word) and value.name in DTYPE_SPELLINGS else value


def _as_modifiers(value: Any) -> Modifiers:
    if isinstance(value, Modifiers):
        return value
    name = str(value).lower()
    if name in FILLS:
        return Modifiers(fill=Fill(name))
    if name in LAYOUTS or name in NPU_FORMATS:
        return Modifiers(layout=name)
    if name in (PERMUTED, "strides"):
        raise CaseError(f"{name} takes one number for each dimension, as in {name}(1,0)")
    raise CaseError(f"{literal(value)} is not a layout or a fill; {suggest(name, [*LAYOUTS, *NPU_FORMATS])}")


def _merge(first: Modifiers, second: Modifiers) -> Modifiers:
    if first.fill and second.fill:
        raise CaseError(f"a tensor has one fill; choose between {first.fill} and {second.fill}")
    strides = second.strides if first.strides is None else first.strides
    return Modifiers(_joint_layout(first.layout, second.layout), first.fill or second.fill, strides)


def _joint_layout(first: str | None, second: str | None) -> str | None:
    if first is None or second is None:
        return first or second
    other = layout_of(second if first == OFFSET else first)
    if OFFSET not in (first, second) or other.offset:
        raise CaseError(f"a tensor has one layout, and offset beside it; choose between {first} and {second}")
    if other.name in NPU_FORMATS:
        raise CaseError(f"offset does not go with {other.name}: an NPU format belongs to a whole storage")
    return str(other._replace(offset=True))
