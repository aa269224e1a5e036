"""torch's other names for the activations."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from opconform.operators.spellings import Found, Spellings, Translate, bound


def _functional_softmax(op: str, input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Found:
    return bound(op, input, dim, dtype)


def _softmax_kernel(op: str, input: Any, dim: int, half_to_float: bool) -> Found:
    return bound(op, input, dim, torch.float32 if half_to_float else None)


_SOFTMAXES = ("softmax", "log_softmax")
_NATIVE: dict[str, Translate] = {
    **{prefix + op: partial(bound, op) for op in _SOFTMAXES for prefix in ("", "special_")},
    **{f"_{op}": partial(_softmax_kernel, op) for op in _SOFTMAXES},
    **{f"{op}_": partial(bound, op, inplace=True) for op in ("silu", "hardswish")},
}

SPELLINGS = Spellings(
    functional={op: partial(_functional_softmax, op) for op in _SOFTMAXES},
    native=_NATIVE,
    composites=("softmin", "gumbel_softmax"),
)
