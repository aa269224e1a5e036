"""One line to its cases: sequences and grids."""

from __future__ import annotations

import ast
import itertools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from opconform.cases.model import Case, literal
from opconform.errors import CaseError
from opconform.language.pasted import translated
from opconform.language.source import STRING, logical_lines
from opconform.language.values import Evaluator

MAX_GRID = 250_000
MAX_SEQUENCE = 100

_SEMICOLON = re.compile(rf"(?:{STRING}|[^;])+")


def parse_line(text: str, folder: Path | None = None) -> Iterator[Case]:
    """The cases of a line as a person typed it: it may have a comment, or go on inside brackets."""
    for _, line in logical_lines(re.split(r"\r\n|\r|\n", text)):
        yield from expand(line, folder)


def parse_case(text: str) -> Case:
    """The one case of a line."""
    cases = parse_line(text)
    first = next(cases, None)
    if first is None or next(cases, None) is not None:
        raise CaseError(f"expected one case, but the line holds {'none' if first is None else 'several'}")
    return first


def expand(line: str, folder: Path | None = None) -> Iterator[Case]:
    """The cases of a logical line."""
    try:
        yield from _expand(line, folder)
    except CaseError as error:
        if (meant := translated(line)) is None:
            raise
        raise CaseError(f"this is not how a case line spells it; {_hint(meant, folder)}") from error


def _hint(meant: str, folder: Path | None) -> str:
    try:
        cases = list(itertools.islice(_expand(meant, folder), 2))
    except CaseError as error:
        left = str(error)
        if left.startswith("unknown name"):
            left = f"{left.partition(';')[0]}; write a tensor as a dtype and a shape, as in f32[2,3]"
        return f"start from `{meant}`, and mend this: {left}"
    return f"did you mean `{cases[0].id if len(cases) == 1 else meant}`?"


def _expand(line: str, folder: Path | None) -> Iterator[Case]:
    try:
        calls, loops = _syntax(line)
        evaluator = Evaluator(folder)
        if loops:
            _check_names_are_used(calls, loops)
            _check_grid_size(loops, evaluator)
        for _ in _bindings(loops, evaluator):
            try:
                yield Case(tuple(evaluator.call(call) for call in calls))
            except CaseError as error:
                where = ", ".join(f"{name}={literal(value)}" for name, value in evaluator.names.items())
                raise CaseError(f"{error} (where {where})" if where else str(error)) from None
    except (RecursionError, MemoryError):
        raise CaseError("an expression is nested too deeply, past the parser's limit; split it") from None


def _syntax(line: str) -> tuple[list[ast.expr], list[ast.comprehension]]:
    parts = [part for part in _SEMICOLON.findall(line) if part.strip()] if ";" in line else [line]
    if not 1 <= len(parts) <= MAX_SEQUENCE:
        raise CaseError(f"a case holds one call at least, and the limit is {MAX_SEQUENCE}")
    calls: list[ast.expr] = []
    loops: list[ast.comprehension] = []
    for part in parts:
        if loops:
            raise CaseError("a grid's `for` covers every call of the line; move it to the end")
        tree = _parse(part)
        if isinstance(tree, ast.ListComp):
            calls.append(tree.elt)
            loops = tree.generators
        elif isinstance(tree, ast.List) and len(tree.elts) == 1:
            calls.append(tree.elts[0])
        else:
            raise CaseError("a line holds one call; join calls with `;`, or give each its own line")
    return calls, loops


def _parse(text: str) -> ast.expr:
    try:
        if "\\" not in text:
            return ast.parse(f"[{text}]", mode="eval").body
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of unknown escapes
            return ast.parse(f"[{text}]", mode="eval").body
    except (SyntaxError, ValueError) as error:
        near = text[max((getattr(error, "offset", None) or 0) - 12, 0) :][:40].strip()
        cause = getattr(error, "msg", error)
        raise CaseError(f"{cause}, near `{near}`; a case looks like max_pool2d(f32[1,2,6,6], 2)") from None


def _words(nodes: Sequence[ast.AST]) -> set[str]:
    found = (child for node in nodes for child in ast.walk(node) if isinstance(child, (ast.Name, ast.Attribute)))
    return {child.id if isinstance(child, ast.Name) else child.attr for child in found}


def _check_names_are_used(calls: list[ast.expr], loops: list[ast.comprehension]) -> None:
    """An unused name would only repeat each case, so it is a slip."""
    bound: set[str] = set()
    for position, loop in enumerate(loops):
        used = _words([*calls, *(later.iter for later in loops[position + 1 :])])
        for name in sorted(_words([loop.target])):
            if name in bound:
                raise CaseError(f"the grid binds {name!r} twice; rename one")
            if name not in used:
                raise CaseError(f"the grid's name {name!r} is never used by the case; use it or drop its `for`")
            bound.add(name)


def _check_grid_size(loops: list[ast.comprehension], evaluator: Evaluator) -> None:
    """Counts before any case is built, so that the refusal is immediate."""
    too_large = CaseError(f"the grid is too large: the limit is {MAX_GRID} combinations; split it over several lines")
    bound = _words([loop.target for loop in loops])
    independent = [loop for loop in loops if not _words([loop.iter]) & bound]
    if math.prod(len(_choices(loop, evaluator)[: MAX_GRID + 1]) for loop in independent) > MAX_GRID:
        raise too_large
    if len(independent) < len(loops):
        steps = _bindings(loops, evaluator, every_step=True)
        if any(count > MAX_GRID for count, _ in enumerate(steps)):
            raise too_large


def _choices(loop: ast.comprehension, evaluator: Evaluator) -> Sequence[Any]:
    choices = evaluator.value(loop.iter)
    if not isinstance(choices, (tuple, range)):
        raise CaseError(f"`for` needs a tuple or a range; did you mean ({literal(choices)},)?")
    return choices


def _bindings(loops: list[ast.comprehension], evaluator: Evaluator, *, every_step: bool = False) -> Iterator[None]:
    """Stops at each combination, with its names bound in `evaluator`; or at every step towards one."""
    if not loops:
        if not every_step:
            yield
        return
    for choice in _choices(loops[0], evaluator):
        if every_step:
            yield
        _assign(loops[0].target, choice, evaluator.names)
        if all(evaluator.value(condition) for condition in loops[0].ifs):
            yield from _bindings(loops[1:], evaluator, every_step=every_step)


def _assign(target: ast.expr, value: Any, names: dict[str, Any]) -> None:
    if isinstance(target, ast.Name):
        names[target.id] = value
    elif isinstance(target, (ast.Tuple, ast.List)) and isinstance(value, tuple) and len(value) == len(target.elts):
        for element, item in zip(target.elts, value):
            _assign(element, item, names)
    else:
        raise CaseError(f"cannot unpack {literal(value)} into {ast.unparse(target)}; give one value for each name")
