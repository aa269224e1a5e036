"""Hears a test's checks as they run, whichever library they come from, by tracing calls."""

from __future__ import annotations

import ast
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from opconform.compat.places import is_users

_ASSERTION = re.compile(r"assert.*|raises|warns|deprecated_call|gradcheck|gradgradcheck")
#: NumPy's comparisons, which check nothing until their answer is asserted.
_PREDICATES = ("allclose", "isclose", "array_equal")
_FAILS = re.compile(r"fail\w*|exit")

Tracer = Callable[[FrameType, str, Any], Any]


class Listener:
    """Subclasses are told of each check that the user's code makes."""

    def assertion(self, name: str, arguments: list[Any]) -> None:
        """A call such as `assertEqual`."""

    def predicate(self, name: str, arguments: list[Any]) -> None:
        """A call such as `np.allclose`."""

    def statement(self) -> None:
        """An `assert`, or a branch that can raise."""

    def inside(self, within: bool) -> None:
        """The library's code for an assertion or a predicate begins or ends."""


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    def on_call(frame: FrameType, event: str, argument: Any) -> Tracer | None:
        code, caller = frame.f_code, frame.f_back
        role = _role(code)
        if role is None:
            return None
        if role == "checks":
            return on_line
        while caller is not None and caller.f_code.co_filename.startswith("<__array_function__"):  # NumPy 1
            caller = caller.f_back
        if caller is None or not is_users(caller.f_code.co_filename):
            return None
        if caller.f_lineno in _vacuous_lines(caller.f_code.co_filename):
            return None
        listener.inside(True)
        names = [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]
        tell = listener.assertion if role == "assertion" else listener.predicate
        tell(code.co_name, [frame.f_locals.get(name) for name in names])
        frame.f_trace_lines = False
        return on_return

    def on_line(frame: FrameType, event: str, argument: Any) -> Tracer:
        if event == "line" and frame.f_lineno in _checking_lines(frame.f_code.co_filename):
            listener.statement()
        return on_line

    def on_return(frame: FrameType, event: str, argument: Any) -> Tracer:
        if event == "return":
            listener.inside(False)
        return on_return

    before, in_threads = sys.gettrace(), threading.gettrace()
    sys.settrace(on_call)
    threading.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
        threading.settrace(in_threads)


def _role(code: CodeType) -> str | None:
    return _role_in(code.co_filename, code.co_name)


@cache
def _role_in(file: str, name: str) -> str | None:
    if is_users(file):
        return "checks" if _checking_lines(file) else None
    if _ASSERTION.fullmatch(name):
        return "assertion"
    return "predicate" if name in _PREDICATES else None


def _nodes(file: str) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(Path(file).read_bytes()))
    except (OSError, SyntaxError, ValueError):
        return iter(())


@cache
def _checking_lines(file: str) -> frozenset[int]:
    """Each `assert`, and each branch that leads to a failure or steers round one."""
    lines: set[int] = set()
    for node in _nodes(file):
        if isinstance(node, ast.Assert) and not isinstance(node.test, ast.Constant):
            lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
        elif isinstance(node, (ast.If, ast.Try)) and any(map(_can_fail, ast.walk(node))):
            lines.update(range(node.lineno, node.body[0].lineno + 1))
        elif isinstance(body := getattr(node, "body", None), list) and body and _can_fail(body[-1]):
            branches = [each for part in body for each in ast.walk(part) if isinstance(each, (ast.If, ast.Try))]
            lines.update(line for each in branches for line in range(each.lineno, each.body[0].lineno + 1))
    return frozenset(lines)


@cache
def _vacuous_lines(file: str) -> frozenset[int]:
    """Those that hold only an assertion such as `assertTrue(True)`."""
    calls = [node for node in _nodes(file) if isinstance(node, ast.Call) and _ASSERTION.fullmatch(_name(node))]
    vacuous = [call for call in calls if _name(call) == "assertTrue" and _truth(call) is True]
    return frozenset({call.lineno for call in vacuous} - {call.lineno for call in calls if call not in vacuous})


def _name(node: ast.AST | None) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", getattr(node, "id", ""))


def _truth(call: ast.Call) -> bool | None:
    """Of its first argument, if that is a literal."""
    return bool(call.args[0].value) if call.args and isinstance(call.args[0], ast.Constant) else None


def _can_fail(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return _can_fail(node.value)
    if isinstance(node, ast.Call):
        refuted = (_name(node), _truth(node)) in (("assertTrue", False), ("assertFalse", True))
        return refuted or bool(_FAILS.fullmatch(_name(node)))
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Constant) and not node.test.value
    return isinstance(node, ast.Raise) and _name(node.exc) != "SkipTest"
