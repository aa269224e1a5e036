"""The names of layouts, tensors and features that an entry may use. They follow from the operators' declarations."""

from __future__ import annotations

import re
from collections.abc import Iterator

from opconform.cases.layouts import OFFSET, PERMUTED
from opconform.cases.names import GRADIENT, INDICES, OUT, direction_name, incoming_name, second_name
from opconform.cases.vocabulary import LAYOUTS, NPU_FORMATS
from opconform.declaration.axes import SPATIAL, Windowed, axis_names
from opconform.declaration.features import (
    BACKWARD,
    DATA,
    DTYPE,
    DTYPE_ARGUMENT,
    LAYOUT,
    RANK,
    SECOND,
    variable_features,
)
from opconform.declaration.operator import Operator
from opconform.declaration.registry import OPERATORS

_STRIDED = (*LAYOUTS, "strides", PERMUTED)
LAYOUT_NAMES = (*_STRIDED, *NPU_FORMATS, *(f"{name}.{OFFSET}" for name in _STRIDED))
#: A tensor's place in a tuple, the order of `permuted`, the number of a result, or a dimension's place in a group.
_NUMBERS = re.compile(r"\[\d+\]|\([\d,]*\)|\.\d+\b| \d+$")


def general_name(name: str) -> str:
    return _NUMBERS.sub("", name)


def _chosen(operators: frozenset[str] | None) -> list[Operator]:
    return [OPERATORS[op] for op in operators or OPERATORS]


def _given(operator: Operator) -> list[str]:
    """Its parameters and its incoming gradients."""
    return [*operator.params, OUT, GRADIENT, *map(incoming_name, operator.results)]


def tensor_names(operators: frozenset[str] | None) -> list[str]:
    names = {INDICES}
    for operator in _chosen(operators):
        names.update(operator.results, _given(operator), map(direction_name, operator.params))
        names.update(map(second_name, _given(operator)))
    return sorted(names)


def _extent_names(operator: Operator) -> Iterator[str]:
    for name, axis in operator.axes.items():
        yield name.replace("_", " ")
        if isinstance(axis, Windowed) and axis.prefix:
            yield from (f"{axis.prefix} {each}" for each in SPATIAL)


def feature_names(operators: frozenset[str] | None) -> list[str]:
    """A size may be that of any operator, since one entry can be about operators that name their axes differently."""
    names = {DTYPE, DTYPE_ARGUMENT, BACKWARD, SECOND, RANK, *axis_names(5, 3), *(f"output {each}" for each in SPATIAL)}
    names.update(name for operator in OPERATORS.values() for name in _extent_names(operator))
    for operator in _chosen(operators):
        names.update(operator.params, [OUT], variable_features(operator.name))
        tensors = (*_given(operator), *map(direction_name, operator.params))
        names.update(name + part for name in tensors for part in (LAYOUT, DATA))
    return sorted(names)


def is_feature(name: str, operators: frozenset[str] | None = None) -> bool:
    return "dimension " in name or general_name(name) in feature_names(operators)
