"""Gives `torch.empty` known contents.

Left as it is, the memory may hold an infinity, which fails `assertRtolEqual` by luck, or only zeros, which hide a wrong
kernel. The values are exact in every float type, so they can be recognised after any copy or cast.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.compat import places
from opconform.compat.model import SourceLine
from opconform.simulator.internals import unobserved

MAKERS = ("empty", "empty_like", "empty_strided", "new_empty")
#: The global name under which a test file finds `constructor`.
CONSTRUCTOR = "__opconform_constructor__"

_TENSOR_TYPES = re.compile(r"(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte)?Tensor|new")
_FLOATS = [count / 512 for count in (233, -139, 181, -251, 149, 211, -197, -163, 241, 131, -223, 173, -191)]
_INTEGERS = [113, 79, 101, 127, 83, 107, 73, 97, 109, 71, 103, 89, 67]
_LARGEST = 2**27  # a larger one is there to take up memory
_SAMPLE = 2**16
# Random bfloat16 data hits one of the floats once in 80 draws, and small integers hit theirs far more often.
_FEWEST_FLOATS, _FEWEST_INTEGERS = 4, 12

#: Where the latest one of each size and first value was made. Each line starts the pattern at a value of its own.
_made: dict[tuple[int, int], SourceLine] = {}
_starts: dict[SourceLine, int] = {}


def fill(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    if 0 < count <= _LARGEST and not tensor.is_meta:
        with suppress(RuntimeError):  # sparse, quantized, or with elements that overlap
            values = _pattern(_FLOATS if tensor.is_floating_point() else _INTEGERS, count)
            pattern = torch.tensor(values, device="cpu").to(tensor.dtype)
            tensor.data.copy_(pattern.repeat(count // len(pattern) + 1)[:count].view(tensor.shape))
    return tensor


def _pattern(values: Sequence[float], count: int) -> list[float]:
    place = places.here()
    start = _starts.setdefault(place, len(_starts) % len(values))
    _made.pop((count, start), None)
    _made[count, start] = place
    return [*values[start:], *values[:start]]


def mark_constructors(tree: ast.Module) -> ast.Module:
    """Send calls such as `torch.FloatTensor(2, 3)` through `constructor`. No torch function mode sees them."""
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Call) and _TENSOR_TYPES.fullmatch(
            getattr(node.func, "attr", getattr(node.func, "id", ""))
        ):
            node.func = ast.copy_location(ast.Call(ast.Name(CONSTRUCTOR, ast.Load()), [node.func], []), node.func)
    return ast.fix_missing_locations(tree)


def constructor(make: Callable[..., Any]) -> Callable[..., Any]:
    """`make`, which fills its tensor if it is one of torch's constructors and was given a size."""
    name = getattr(make, "__name__", "")
    owners = (torch, getattr(torch, "npu", None))
    is_type = any(getattr(owner, name, None) is make for owner in owners)
    if not (is_type or isinstance(getattr(make, "__self__", None), Tensor)):
        return make

    def filled(*args: Any, **kwargs: Any) -> Any:
        tensor = make(*args, **kwargs)
        size = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
        with unobserved():
            is_blank = all(isinstance(each, Integral) for each in size) and tensor.shape == size
            return fill(tensor) if is_blank else tensor

    return filled


def watch_numpy() -> None:
    """Have `np.empty` filled too, where the user's code calls it."""
    empty = np.empty

    @wraps(empty)
    def filled(*args: Any, **kwargs: Any) -> Any:
        array = empty(*args, **kwargs)
        if array.dtype.kind == "f" and array.size <= _LARGEST and places.is_users(sys._getframe(1).f_code.co_filename):
            array.flat[:] = _pattern(_FLOATS, array.size)
        return array

    vars(np)["empty"] = filled


def made_at(values: Tensor) -> SourceLine | None:
    """Where this CPU tensor's memory was made, if half of it or more was never written."""
    if not _made:
        return None
    flat = values.reshape(-1)
    sample = flat[:: flat.numel() // _SAMPLE + 1].double()
    floats, integers = max(_FEWEST_FLOATS, len(sample) / 2), max(_FEWEST_INTEGERS, len(sample))
    for pattern, needed in ((_FLOATS, floats), (_INTEGERS, integers)):
        found = sample[torch.isin(sample, sample.new_tensor(pattern))]
        if len(found) >= needed and len(found.unique()) > 1:  # one value throughout is a fill, such as 127
            key = values.numel(), [*pattern].index(found[0].item())
            return _made[max(reversed(_made), key=lambda each: (each[1] == key[1], each[0] == key[0]))]
    return None
