"""Gives `torch.empty` known contents.

Left as it is, the memory may hold an infinity, which fails `assertRtolEqual` by luck, or only zeros, which hide a wrong
kernel. The values are exact in every float type, so they can be recognised after any copy or cast.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.compat import places
from opconform.compat.model import Place

MAKERS = ("empty", "empty_like", "empty_strided", "new_empty")

_FLOATS = [count / 512 for count in (233, -139, 181, -251, 149, 211, -197, -163, 241, 131, -223, 173, -191)]
_INTEGERS = [113, 79, 101, 127, 83, 107, 73, 97, 109, 71, 103, 89, 67]
_LARGEST = 2**27  # a larger one is there to take up memory
_SAMPLE = 2**16
# Random bfloat16 data hits one of the floats once in 80 draws, and small integers hit theirs far more often.
_FEWEST_FLOATS, _FEWEST_INTEGERS = 4, 12

#: Where the latest one of each size was made.
_made: dict[int, Place] = {}


def fill(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    if 0 < count <= _LARGEST and not tensor.is_meta:
        with suppress(RuntimeError):  # sparse, quantized, or with elements that overlap
            pattern = torch.tensor(_FLOATS if tensor.is_floating_point() else _INTEGERS, device="cpu").to(tensor.dtype)
            tensor.data.copy_(pattern.repeat(count // len(pattern) + 1)[:count].view(tensor.shape))
            _note(count)
    return tensor


def _note(count: int) -> None:
    _made.pop(count, None)
    _made[count] = places.here()


def watch_numpy() -> None:
    """Have `np.empty` filled too, where the user's code calls it."""
    empty = np.empty

    @wraps(empty)
    def filled(*args: Any, **kwargs: Any) -> Any:
        array = empty(*args, **kwargs)
        if array.dtype.kind == "f" and array.size <= _LARGEST and places.is_users(sys._getframe(1).f_code.co_filename):
            array.flat[:] = _FLOATS
            _note(array.size)
        return array

    vars(np)["empty"] = filled


def made_at(values: Tensor) -> Place | None:
    """Where this CPU tensor's memory was made, if half of it or more was never written."""
    if not _made:
        return None
    flat = values.reshape(-1)
    sample = flat[:: flat.numel() // _SAMPLE + 1].double()
    if values.is_floating_point():
        pattern, needed = _FLOATS, max(_FEWEST_FLOATS, len(sample) / 2)
    else:
        pattern, needed = [float(each) for each in _INTEGERS], max(_FEWEST_INTEGERS, len(sample))
    if torch.isin(sample, sample.new_tensor(pattern)).sum() < needed:
        return None
    return _made.get(values.numel()) or next(reversed(_made.values()))
