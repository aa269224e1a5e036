"""Works out the case line that was meant by a line pasted from torch code. It only ever makes a hint."""

from __future__ import annotations

import ast
import re

from opconform.cases.vocabulary import DTYPE_SPELLINGS

_MODULES = ("F", "torch", "nn", "functional", "math", "np", "numpy")
#: Each function that makes a tensor: how many of its arguments come before the shape, and the fill that is like it.
_FACTORIES = {
    "randn": (0, ""),
    "empty": (0, ""),
    "rand": (0, ".uniform(0,1)"),
    "zeros": (0, ".values(0)"),
    "ones": (0, ".values(1)"),
    "randint": (2, ".ints({0},{1}-1)"),
}
#: Methods that change nothing that a case line says.
_SILENT = ("to", "contiguous", "cuda", "npu", "cpu", "clone", "detach", "requires_grad_", "sum", "mean")
_PROMPT_AND_TARGET = re.compile(r"^(?:>>>|In \[\d+\]:)?\s*(?:return\s+|[\w, ]+=(?!=)\s*)?")


def translated(line: str) -> str | None:
    """None if the line holds nothing of torch's spelling."""
    code = _PROMPT_AND_TARGET.sub("", line)
    lists = "; ".join(f"[{part}]" for part in code.split(";"))  # a grid is a list without its brackets
    try:
        before, after = ast.unparse(ast.parse(lists)), ast.unparse(_Translator().visit(ast.parse(lists)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    return None if (code, before) == (line, after) else "; ".join(part[1:-1] for part in after.split("\n"))


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Translator(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        return ast.Name(node.attr) if isinstance(node.value, ast.Name) and node.value.id in _MODULES else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            return _method(node, node.func.attr, node.func.value)
        name, first = ast.unparse(node.func), next(iter(node.args), None)
        if name == "float" and isinstance(first, ast.Constant):
            return _expression(str(first.value).lower().replace("infinity", "inf"))
        if name == "Size" and first:
            return first
        if name in DTYPE_SPELLINGS:
            return _expression(f"{name}[{_shape(node.args)}]")
        if name == "full" and len(node.args) == 2:
            return _with_options(f"f32[{_shape(node.args[:1])}].values({ast.unparse(node.args[1])})", node)
        if name in _FACTORIES:
            count, fill = _FACTORIES[name]
            limits = ["0", "0", *map(ast.unparse, node.args[:-1])][-2:]
            shape = _shape(node.args[-1:] if count else node.args)
            return _with_options(f"{'i64' if count else 'f32'}[{shape}]{fill.format(*limits)}", node)
        return node


def _shape(args: list[ast.expr]) -> str:
    items = args[0].elts if len(args) == 1 and isinstance(args[0], (ast.Tuple, ast.List)) else args
    return ",".join(map(ast.unparse, items)) or "()"


def _method(call: ast.Call, name: str, owner: ast.expr) -> ast.expr:
    if name == "backward":
        return _expression(f"grad({ast.unparse(owner)})")
    if name in DTYPE_SPELLINGS or name in _SILENT:
        return _with_options(ast.unparse(owner), call, name)
    return call


def _with_options(tensor: str, call: ast.Call, method: str = "") -> ast.expr:
    """With the dtype and the memory format that the call names."""
    for word in (method, *map(ast.unparse, (*call.args, *(each.value for each in call.keywords)))):
        if word in DTYPE_SPELLINGS:
            tensor = re.sub(r"^\w+(?=\[)", word, tensor)
        elif word.startswith("channels_last"):
            tensor += ".channels_last"
    return _expression(tensor)
