"""What a kernel could tell a case by: its features, with sizes reduced to the limits that they pass."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from opconform.cases.model import Case, Fill
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.declaration.features import LAYOUT, features

Trait = tuple[str, Hashable]

#: Widths of vectors, tiles and launches. A size has a trait for each one that it is above.
LIMITS = (1, 16, 64, 256, 1024, 2**16)
VECTOR = 8
#: Up to this, each value of an argument may have code of its own.
SMALL_ARGUMENT = 4


def traits(case: Case) -> list[Trait]:
    call = case.last
    tensors, found = call.all_tensors, list[Trait]()
    for name, value in features(call).items():
        if name.endswith(LAYOUT):
            tensor = tensors[name.removesuffix(LAYOUT)]
            found += _layout_traits(name, value, sum(size > 1 for size in tensor.shape))
        else:
            found += _value_traits(name, value, name in call.args)
    for name, tensor in call.tensors.items():
        found.append((f"{name} rank", len(tensor.shape)))
    found += _value_traits("elements in all", call.input.numel, False)
    found += _value_traits("output elements", math.prod(call.output_shape or (0,)), False)
    marks = {"rejects": call.rejects, "several calls": len(case.calls) > 1, "repeats": call.repeat > 1}
    marks["some gradients"] = bool(call.grad and call.grad.wrt)
    return found + [(name, True) for name, is_set in marks.items() if is_set]


def _layout_traits(name: str, layout: str, long_axes: int) -> list[Trait]:
    if layout in NPU_FORMATS:
        return [(name, "NPU format")]
    return [(name, layout.partition("(")[0])] if long_axes > 1 or layout == "contiguous" else []


@lru_cache(maxsize=2**16, typed=True)
def _value_traits(name: str, value: Any, is_argument: bool) -> tuple[Trait, ...]:
    if isinstance(value, tuple):
        members = {trait: None for each in value for trait in _value_traits(name, each, is_argument)}
        return (*members, (name, "even" if len(set(value)) < 2 else "uneven"), (f"{name} length", len(value)))
    if isinstance(value, Fill):
        return ((name, (value.kind, *map(_magnitude, value.args[:2]))),)
    if type(value) is float:
        return ((name, _magnitude(value)),)
    if type(value) is not int:
        return ((name, str(value)),)
    if value <= 1:
        return ((name, max(value, -2)),)
    passed: list[Hashable] = [f"above {limit}" for limit in LIMITS if value > limit]
    if value >= VECTOR:
        passed.append("ragged" if value % VECTOR else "whole vectors")
    elif is_argument:
        passed.append(min(value, SMALL_ARGUMENT))
    return tuple((name, each) for each in passed)


def _magnitude(number: Any) -> str:
    """Its sign, and its size to within a few powers of ten."""
    if not isinstance(number, (int, float)) or not number or not math.isfinite(number):
        return str(number)
    return f"{'-' * (number < 0)}1e{2 * round(math.log10(abs(number)) / 2)}"
