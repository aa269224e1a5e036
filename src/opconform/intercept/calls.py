"""From a torch call to an operator's name and plain arguments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.cases.model import Arguments, Call, TensorSpec
from opconform.cases.vocabulary import DTYPE_SPELLINGS
from opconform.errors import CaseError
from opconform.intercept.spellings import FUNCTIONAL, NATIVE
from opconform.specs import get_spec, make_call
from opconform.specs.base import tensor as read_tensor

_NAMESPACES = ("aten", "npu")
_NATIVE_MODULES = ("torch", "torch._C._nn", "opconform.simulator.vendor")
_FUNCTIONAL_MODULE = "torch.nn.functional"
_DESTINATIONS = ("out", "output", "indices")


def torch_name(func: Any) -> str:
    """`conv2d` for every spelling of it, and `grad` for the getter of `Tensor.grad`."""
    name = getattr(getattr(func, "overloadpacket", func), "__name__", "")
    return getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def recognise(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> tuple[str, Arguments] | None:
    """The operator that gives the same result as this call, and all its arguments by name.

    Tensors are passed through; everything else is plain (tuples, ints, floats) and has its canonical spelling.
    `out=` is ignored. None is any other function, or arguments that do not fit the function's signature.
    """
    name = torch_name(func)
    if name not in FUNCTIONAL and name not in NATIVE:
        return None
    module = getattr(func, "__module__", None) or ""
    if module == _FUNCTIONAL_MODULE:
        translate = FUNCTIONAL.get(name)
    elif module in _NATIVE_MODULES or ("_ops." in module and module.rpartition(".")[2] in _NAMESPACES):
        translate = NATIVE.get(name)
    else:
        return None
    if translate is None:
        return None
    keywords = {key: value for key, value in (kwargs or {}).items() if key not in _DESTINATIONS}
    if "self" in keywords:
        keywords["input"] = keywords.pop("self")
    try:
        op, given = translate(*args, **keywords)
        return op, _canonical(op, given)
    except (TypeError, LookupError, AttributeError, CaseError):
        return None


def describe_call(op: str, args: Arguments, layouts: Mapping[str, str] | None = None) -> Call:
    """What `recognise` found, as a `Call`. Raises `CaseError` for a dtype that case lines lack."""
    specs = {}
    for name, value in args.items():
        if isinstance(value, Tensor):
            dtype = str(value.dtype).removeprefix("torch.")
            if dtype not in DTYPE_SPELLINGS:
                raise CaseError(f"{op} on {dtype} is not among the operators checked")
            specs[name] = TensorSpec(
                DTYPE_SPELLINGS[dtype], tuple(value.shape), (layouts or {}).get(name, "contiguous")
            )
    return make_call(op, {**args, **specs})


def _canonical(op: str, given: Arguments) -> Arguments:
    spec = get_spec(op)
    bound = spec.bind((), given)
    tensors = {param.name: bound[param.name] for param in spec.params if _takes_tensor(param.name, param.read)}
    tensors = {name: value for name, value in tensors.items() if value is not None}
    if not all(value.layout == torch.strided and not value.is_nested for value in tensors.values()):
        raise TypeError("not dense tensors")
    shapes = {name: TensorSpec("f32", _plain(value.shape)) for name, value in tensors.items()}
    plain = {name: shapes[name] if name in shapes else _plain(value) for name, value in bound.items()}
    return {**spec.canonical(plain), **tensors}


def _takes_tensor(name: str, read: Any) -> bool:
    return read is read_tensor or name in ("weight", "bias")


def _plain(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    return tuple(map(_plain, value)) if isinstance(value, (tuple, list)) else value
