"""The calls that capture knows: those of the built-in operators and of the user's own, with their `out=`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opconform.cases.names import OUT
from opconform.custom.files import REGISTERED_IN
from opconform.declaration.registry import get_operator
from opconform.errors import CaseError
from opconform.intercept.calls import torch_name, translated
from opconform.intercept.spellings import METHODS, WITH_EXTRAS
from opconform.operators.spellings import Found

_FOREACH = "_foreach_"


def find_operator(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found | None:
    """Raises `CaseError` if the name is an operator's and the arguments do not fit it, and `NoComputation`."""
    name = torch_name(func)
    found = _users_call(name, args, kwargs) or translated(func, args, kwargs, with_extras=True)
    if found is None:
        if (name in METHODS or name in WITH_EXTRAS) and not is_foreign(func):
            raise CaseError("no case line has such arguments")
        return None
    (op, given), out = found, kwargs.get(OUT)
    operator = get_operator(op)
    # One of another shape is resized first, and so is as good as a new tensor.
    if operator.has_out and operator.is_declared and isinstance(out, Tensor):
        return op, given | {OUT: out} if out.shape == operator.output_shape(given) else given
    return found


def _users_call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found | None:
    for op in REGISTERED_IN:
        operator = get_operator(op)
        if name in (op, (operator.torch or "").rpartition(".")[2] or op):
            # torch's functions add keywords such as `inplace=False`, `dtype=None` and `_stacklevel` themselves.
            unused = [key for key, each in kwargs.items() if each is None or each is False or key[0] == "_"]
            keywords = {
                key: each for key, each in kwargs.items() if key in operator.params or key not in (OUT, *unused)
            }
            try:
                return op, operator.bind(args, keywords)
            except CaseError as error:
                raise CaseError(f"torch's arguments do not fit the registered parameters ({error})") from None
    return None


def foreach_calls(func: Any, args: Sequence[Any]) -> list[tuple[Any, list[Any]]] | None:
    """For a `_foreach_` function, as optimisers use: the method and the arguments for each tensor of its lists."""
    name = torch_name(func)
    if not name.startswith(_FOREACH) or not hasattr(Tensor, method := name.removeprefix(_FOREACH)):
        return None
    if not args or not isinstance(args[0], (list, tuple)):
        return None
    columns = [each if isinstance(each, (list, tuple)) else [each] * len(args[0]) for each in args]
    return [(getattr(Tensor, method), list(row)) for row in zip(*columns)]


def is_foreign(func: Any) -> bool:
    """Whether it is an operator of a library other than torch."""
    module = getattr(func, "__module__", None) or ""
    return "_ops." in module and not module.endswith((".aten", ".prim", ".prims", ".profiler"))
