"""The calls that capture knows beyond those of `opconform.intercept`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opconform.custom.files import HOMES
from opconform.errors import CaseError
from opconform.intercept import recognise, torch_name
from opconform.intercept.spellings import NATIVE, Found
from opconform.specs import get_spec

#: Functions that torch writes in Python on top of our operators. A function mode sees only the outer call.
COMPOSITES = {"lp_pool1d", "lp_pool2d", "lp_pool3d", "local_response_norm", "stft"}


def find_operator(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Found | None:
    """Raises `CaseError` for a call that has the name of an operator, and arguments that do not fit it."""
    name = torch_name(func)
    if name in HOMES:
        keywords = {key: value for key, value in kwargs.items() if key != "inplace" or value}  # F.silu adds it
        return name, get_spec(name).bind(args, keywords)
    if name == "native_group_norm":  # it also returns the statistics, so it is no spelling of group_norm
        return _native_group_norm(*args, **kwargs)
    found = recognise(func, args, kwargs)
    if found is None and name in NATIVE and not is_foreign(func):
        raise CaseError("no case line has such arguments")
    return found


def is_foreign(func: Any) -> bool:
    """Whether it is an operator of a library other than torch."""
    module = getattr(func, "__module__", None) or ""
    return "_ops." in module and not module.endswith((".aten", ".prim", ".prims", ".profiler"))


def _native_group_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, N: int, C: int, HxW: int, group: int, eps: float
) -> Found:
    if tuple(input.shape[:2]) != (N, C):
        raise CaseError("its sizes are not those of its input")
    return "group_norm", {"input": input, "num_groups": group, "weight": weight, "bias": bias, "eps": eps}
