"""From a torch call to an operator's name and plain arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.cases.model import Arguments, Call, TensorSpec, tensors_among
from opconform.declaration.calls import make_call
from opconform.declaration.registry import get_operator, is_built_in
from opconform.errors import CaseError
from opconform.intercept.spellings import FUNCTIONAL, METHODS, NATIVE, WITH_EXTRAS
from opconform.operators.invoke import spelled_arguments
from opconform.operators.spellings import Found, NoComputation
from opconform.tensors.values import DTYPE_NAMES

_NAMESPACES = ("aten", "npu")
_NATIVE_MODULES = (
    "torch",
    "torch._C._nn",
    "torch._C._linalg",
    "torch._C._special",
    "torch.functional",
    "opconform.simulator.vendor",
)
_FUNCTIONAL_MODULE, _TENSOR_MODULE = "torch.nn.functional", "torch._tensor"
_DESTINATIONS = ("out", "output", "indices")


def torch_name(func: Any) -> str:
    """`conv2d` for every spelling of it, and `grad` for the getter of `Tensor.grad`."""
    name = getattr(getattr(func, "overloadpacket", func), "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def recognise(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, *, with_extras: bool = False
) -> Found | None:
    """The built-in operator that gives the same result as this call, and all its arguments by name.

    Tensors and dtypes are passed through; everything else is plain (tuples, ints, floats) and has its canonical
    spelling. `out=` is ignored. None is any other function, or arguments that do not fit the function's signature.
    `with_extras` admits functions that return more than the operator's results.
    """
    try:
        return translated(func, args, kwargs, with_extras=with_extras)
    except (NoComputation, CaseError):
        return None


def translated(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, *, with_extras: bool) -> Found | None:
    """As `recognise`, but it raises `NoComputation` for a view, and `CaseError` for what no case line can hold."""
    name = torch_name(func)
    if name not in METHODS and name not in WITH_EXTRAS:
        return None
    module = getattr(func, "__module__", None) or ""
    if module == _FUNCTIONAL_MODULE:
        translate = FUNCTIONAL.get(name)
    elif module == _TENSOR_MODULE or getattr(func, "__objclass__", None) is torch._C.TensorBase:
        translate = METHODS.get(name)
    elif module in _NATIVE_MODULES or ("_ops." in module and module.rpartition(".")[2] in _NAMESPACES):
        translate = NATIVE.get(name) or (WITH_EXTRAS.get(name) if with_extras else None)
    else:
        return None
    if translate is None:
        return None
    keywords = {key: value for key, value in (kwargs or {}).items() if key[0] != "_"}
    if keywords.keys() & _DESTINATIONS[:2]:
        keywords = {key: value for key, value in keywords.items() if key not in _DESTINATIONS}
    if "self" in keywords:
        keywords["input"] = keywords.pop("self")
    try:
        op, given = translate(*args, **keywords)
        return (op, _canonical(op, given)) if is_built_in(op) else None
    except (TypeError, LookupError, AttributeError):
        return None


def describe_call(op: str, args: Arguments, layouts: Mapping[str, str] | None = None) -> Call:
    """What `recognise` found, as a `Call`. Raises `CaseError` for a dtype that case lines lack."""
    specs = {}
    for name, tensor in tensors_among(args, Tensor).items():
        if tensor.dtype not in DTYPE_NAMES:
            raise CaseError(f"{op} on {str(tensor.dtype).removeprefix('torch.')} is not among the operators checked")
        layout = (layouts or {}).get(name, "contiguous")
        specs[name] = TensorSpec(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), layout)
    return make_call(op, spelled_arguments(args, specs))


def _canonical(op: str, given: Arguments) -> Arguments:
    operator = get_operator(op)
    args = operator.bind((), given)
    real = {
        name: each for name, each in args.items() if name in operator.tensor_params or isinstance(each, torch.dtype)
    }
    tensors = tensors_among(real, Tensor)
    if not all(each.layout == torch.strided and not each.is_nested for each in tensors.values()):
        raise TypeError("not dense tensors")
    shapes = {name: TensorSpec("f32", _plain(each.shape)) for name, each in tensors.items()}
    plain = {name: value if name in real else _plain(value) for name, value in args.items()}
    return {**operator.canonical(spelled_arguments(plain, shapes)), **real}


def _plain(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, (tuple, list)) else value
