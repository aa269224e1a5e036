"""A call as named features, which expectations match and the shrinker changes one at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opconform.cases.geometry import restride
from opconform.cases.model import Call, DtypeName, Grad, tensors_among, with_tensors
from opconform.cases.names import OUT, direction_name
from opconform.cases.vocabulary import DTYPES
from opconform.declaration.calls import replace_call
from opconform.declaration.dtypes import SameAs
from opconform.declaration.params import REQUIRED, Choice
from opconform.declaration.registry import get_operator
from opconform.errors import CaseError

DTYPE, BACKWARD, SECOND, WRT, RANK = "dtype", "backward", "second derivative", "wrt", "rank"
LAYOUT, DATA, OWN_DTYPE = " layout", " data", " dtype"
#: The feature of a parameter named `dtype`, since that word means the dtype by which the call is counted.
DTYPE_ARGUMENT = "dtype argument"
#: The value of a dtype variable that equals the one that it follows.
SAME = "same"
#: The sizes of a plain call, as far as its arguments allow.
PLAIN_SIZES = (8, 4, 2)


def extents(call: Call) -> dict[str, int]:
    """Empty where the arguments do not fit together, since resizing would repair them."""
    return {} if call.output_shape is None or call.rejects else get_operator(call.op).extents(call.args)


def _arguments(call: Call) -> dict[str, Any]:
    if DTYPE not in call.args:
        return call.args
    renamed = {name: value for name, value in call.args.items() if name != DTYPE}
    return renamed | {DTYPE_ARGUMENT: value.name if isinstance(value := call.args[DTYPE], DtypeName) else value}


def options(call: Call) -> dict[str, Any]:
    """The arguments that are neither tensors nor extents."""
    operator, has_extents = get_operator(call.op), bool(extents(call))
    return {
        name: value
        for name, value in _arguments(call).items()
        if not tensors_among({name: value}) and not (has_extents and operator.is_sizing(name))
    }


def modes(call: Call) -> dict[str, tuple[str, ...]]:
    """For each argument that names a mode, its values, the simplest first."""
    return {name: each.choices for name, each in get_operator(call.op).params.items() if isinstance(each, Choice)}


def optional_tensors(call: Call) -> list[str]:
    return [name for name in call.args if name in call.tensors and default_of(call, name) is None]


def variable_features(op: str) -> dict[str, str]:
    """The dtype variables after the first, by their features. Each is named after its first tensor: "weight dtype"."""
    operator, found = get_operator(op), {}
    for variable in list(operator.dtypes)[1:]:
        for name in [name for name in operator.tensor_params if operator.variable_of(name) == variable][:1]:
            found[name + OWN_DTYPE] = variable
    return found


def other_dtypes(call: Call) -> dict[str, tuple[str, ...]]:
    """For each further dtype variable that a tensor of the call has, the values of its feature, the simplest first."""
    operator, found = get_operator(call.op), {}
    for feature, variable in variable_features(call.op).items():
        if any(operator.variable_of(name) == variable for name in call.tensors):
            declared = operator.dtypes[variable]
            found[feature] = (SAME, *declared.choices(call.dtype)[1:]) if isinstance(declared, SameAs) else declared.all
    return found


def features(call: Call) -> dict[str, Any]:
    """A tensor argument stands for whether it is given; its layout and its data are features of their own."""
    operator = get_operator(call.op)
    found: dict[str, Any] = {
        name: True if tensors_among({name: each}) else each for name, each in _arguments(call).items()
    }
    if operator.has_out:
        found.setdefault(OUT, None)
    found |= {DTYPE: call.dtype, BACKWARD: call.grad is not None, SECOND: call.is_second_order}
    found[RANK] = len(call.input.shape)
    for feature, variable in variable_features(call.op).items():
        dtype, declared = operator.dtype_of(variable, call.args), operator.dtypes[variable]
        follows = isinstance(declared, SameAs) and dtype == operator.dtype_of(declared.variable, call.args)
        found[feature] = SAME if follows else dtype
    for name, tensor in call.all_tensors.items():
        found[name + LAYOUT], found[name + DATA] = tensor.layout, tensor.fill
        if tensor.fill is not None and tensor.fill == operator.plain_fill(name, call.args):
            found[name + DATA] = None
    return found | extents(call)


def default_of(call: Call, option: str) -> Any:
    """REQUIRED if it has none."""
    default = get_operator(call.op).default_of(DTYPE if option == DTYPE_ARGUMENT else option)
    return default.name if option == DTYPE_ARGUMENT and isinstance(default, DtypeName) else default


def changed(call: Call, changes: dict[str, Any]) -> Call:
    """`call` with other values for some features. Raises `CaseError` if that is no call."""
    operator, sizes, args, grad = get_operator(call.op), extents(call), dict(call.args), call.grad
    if sizes.keys() & changes.keys():
        args = operator.resized(args, {name: changes.get(name, size) for name, size in sizes.items()})
    for name, value in changes.items():
        if name == DTYPE or name.endswith(OWN_DTYPE):
            args = _with_dtype(call, args, name, value)
        elif name == DTYPE_ARGUMENT and DTYPE in args:
            args[DTYPE] = DtypeName(value) if value in DTYPES else value
        elif name == BACKWARD:
            grad = (grad or Grad()) if value else None
        elif name == SECOND:
            grad = grad and replace(grad, second=(grad.second or Grad()) if value else None)
        elif name == WRT:
            grad = grad and replace(grad, wrt=value)
        elif name.endswith((LAYOUT, DATA)):
            fields: dict[str, Any] = {"layout": value, "strides": None} if name.endswith(LAYOUT) else {"fill": value}
            tensor, present = name.rpartition(" ")[0], tensors_among(args)
            if tensor in present and name.endswith(DATA) and (plain := operator.plain_fill(tensor, args)):
                if value is not None:
                    raise CaseError(f"other data may leave the domain of {tensor}")
                fields = {"fill": plain}
            if tensor in present:
                args = with_tensors(args, {tensor: replace(present[tensor], **fields)})
            elif grad is not None:
                grad = _with_cotangent(call, grad, tensor, fields)
        elif name in args and name not in sizes:
            args[name] = value
    if not call.rejects:
        args = operator.with_fitting_out(args)
    forward = replace_call(call, args, grad=None)
    if forward.output_shape is None and not call.rejects and call.output_shape is not None:
        raise CaseError("the arguments do not fit together")
    return forward if grad is None else replace_call(forward, grad=_fitted(grad, call, forward))


def _with_dtype(call: Call, args: dict[str, Any], feature: str, dtype: str) -> dict[str, Any]:
    """Tensors that have the main dtype only because they follow it change with it."""
    operator, tensors = get_operator(call.op), tensors_among(args)
    main = operator.main_dtype(args)
    if feature == DTYPE:
        followers = [name for name, each in operator.dtypes.items() if isinstance(each, SameAs)]
        variables = [operator.main_variable, *followers]
        names = [
            name for name, each in tensors.items() if operator.variable_of(name) in variables and each.dtype == main
        ]
    else:
        names = [name for name in tensors if operator.variable_of(name) == variable_features(call.op).get(feature)]
    return with_tensors(args, {name: replace(tensors[name], dtype=main if dtype == SAME else dtype) for name in names})


def _with_cotangent(call: Call, grad: Grad, tensor: str, fields: dict[str, Any]) -> Grad:
    """A line has a layout and a fill only for the first incoming gradient and the first direction."""
    if tensor in list(call.incoming.values())[:1]:
        return replace(grad, **fields)
    if grad.second is not None and tensor in map(direction_name, call.differentiated[:1]):
        return replace(grad, second=replace(grad.second, **fields))
    return grad


def _fitted(grad: Grad, old: Call, new: Call) -> Grad:
    """`grad` of the old call, for the new one's tensors and shapes."""
    if grad.wrt:
        grad = replace(grad, wrt=tuple(name for name in grad.wrt if name in new.tensors) or None)
    for result in list(old.incoming)[:1]:
        before, after = old.results[result].shape, new.results[result].shape
        if grad.strides and before and after and before != after:
            grad = replace(grad, strides=restride(before, grad.strides, after))
    if grad.second and grad.second.strides and (first := old.differentiated[0]) in new.tensors:
        strides = restride(old.tensors[first].shape, grad.second.strides, new.tensors[first].shape)
        grad = replace(grad, second=replace(grad.second, strides=strides))
    return grad


def lower_ranks(call: Call) -> Iterator[Call]:
    """The call without a dimension of size 1, in each way that it can do without one."""
    operator = get_operator(call.op)
    for args in operator.with_lower_ranks(call.args) if extents(call) else ():
        with suppress(CaseError):
            yield replace_call(call, operator.with_fitting_out(args))


def plain_call(call: Call) -> Call:
    """A small forward call of the same operator, with as little that is unusual as its arguments allow."""
    steps: list[dict[str, Any]] = [{BACKWARD: False}, {DTYPE: "f32"}]
    steps += [{name + LAYOUT: "contiguous", name + DATA: None} for name in call.tensors]
    defaults = {name: default_of(call, name) for name in (*options(call), *optional_tensors(call))}
    steps += [{name: value} for name, value in defaults.items() if value is not REQUIRED]
    sizes = extents(call)
    steps += [{name: max(min(size, limit), 1)} for limit in PLAIN_SIZES for name, size in sizes.items()]
    call = replace_call(call, repeat=1)
    for changes in steps:
        with suppress(CaseError, ArithmeticError, ValueError):
            plainer = changed(call, changes)
            if math.prod(plainer.output_shape or (0,)) >= min(math.prod(call.output_shape or (0,)), 2):
                call = plainer
    return call
