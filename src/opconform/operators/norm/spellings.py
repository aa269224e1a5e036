"""torch's other names for the normalisations."""

from __future__ import annotations

from typing import Any

from opconform.operators.spellings import Found, Spellings, bound


def _group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Found:
    return bound("group_norm", input, num_groups, weight, bias, eps)


def _native_group_norm(input: Any, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float) -> Found:
    if tuple(input.shape[:2]) != (N, C):
        raise TypeError("its sizes are not those of its input")
    return bound("group_norm", input, group, weight, bias, eps)


def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Found:
    return bound("layer_norm", input, normalized_shape, weight, bias, eps)


SPELLINGS = Spellings(
    r"(group|layer)_norm",
    native={"group_norm": _group_norm, "layer_norm": _layer_norm},
    with_extras={"native_group_norm": _native_group_norm, "native_layer_norm": _layer_norm},
)
