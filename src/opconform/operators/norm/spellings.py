"""torch's other names for the normalisations."""

from __future__ import annotations

from typing import Any

from opconform.operators.spellings import Found, Spellings, Translate, bound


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


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Found:
    return bound("rms_norm", input, normalized_shape, weight, eps)


def _batch_norm(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool = True,
) -> Found:
    return bound("batch_norm", input, running_mean, running_var, weight, bias, training, momentum, eps)


def _batch_norm_legit(input: Any, weight: Any, bias: Any, *rest: Any) -> Found:
    """One of its overloads has no running statistics."""
    return _batch_norm(input, weight, bias, *((None, None) if len(rest) == 3 else ()), *rest)


def _batch_norm_in_mode(training: bool) -> Translate:
    def translate(
        input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, momentum: float, eps: float
    ) -> Found:
        return _batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)

    return translate


def _instance_norm(
    input: Any,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Found:
    return bound("instance_norm", input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


SPELLINGS = Spellings(
    r"group_norm",
    native={
        "group_norm": _group_norm,
        "layer_norm": _layer_norm,
        "rms_norm": _rms_norm,
        "batch_norm": _batch_norm,
        "instance_norm": _instance_norm,
    },
    with_extras={
        "native_group_norm": _native_group_norm,
        "native_layer_norm": _layer_norm,
        "_fused_rms_norm": _rms_norm,
        "native_batch_norm": _batch_norm,
        "cudnn_batch_norm": _batch_norm,
        "miopen_batch_norm": _batch_norm,
        "_batch_norm_impl_index": _batch_norm,
        "_native_batch_norm_legit": _batch_norm_legit,
        "_native_batch_norm_legit_no_training": _batch_norm_in_mode(False),
        "_batch_norm_no_update": _batch_norm_in_mode(False),
        "_batch_norm_with_update": _batch_norm_in_mode(True),
    },
)
