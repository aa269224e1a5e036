"""Faulty layer norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    HALVES,
    TORCH_ISSUE,
    Change,
    aligned_down,
    as_dense,
    backward_summed_in_half,
    backward_with,
    forward_with,
    has_tail,
    read_as,
    without_tail,
    wrapped,
    wrong_gradient,
    wrong_output,
    wrong_second_derivative,
)
from opconform.operators.variants import fault


def _width(call: Invocation) -> int:
    return math.prod(call.normalized_shape)


def _height(call: Invocation) -> int:
    return call.input.numel() // max(_width(call), 1)


def _as_rows(call: Invocation, change: Change) -> Change:
    return lambda tensor: change(tensor.reshape(-1, _width(call))).reshape(tensor.shape)


def _with_moments(call: Invocation, moments: Callable[[Tensor], tuple[Tensor, Tensor]], *, when: object) -> Any:
    """`moments` gives each row's mean and variance."""

    def normalised(right: Tensor) -> Tensor:
        rows = call.input.double().reshape(-1, _width(call))
        mean, variance = moments(rows)
        y = ((rows - mean[:, None]) * (variance.double()[:, None] + call.eps).rsqrt()).view(right.shape)
        y = y if call.weight is None else y * call.weight
        return y if call.bias is None else y + call.bias

    return wrong_output(call, normalised, when=when)


@fault("layer_norm", kind="tail", witness="layer_norm(f32[1,17], (17,))")
def layer_norm_skips_the_tail(call: Invocation) -> Any:
    """Features after the last whole block of 16 stay zero."""
    return wrong_output(call, _as_rows(call, without_tail(1, 16)), when=has_tail(_width(call), 16))


@fault("layer_norm", kind="statistics", witness="layer_norm(f32[2,768].normal(1000,0.5), (768,))")
def layer_norm_one_pass_variance(call: Invocation) -> Any:
    """For rows of whole vectors, the variance is E[x^2] - E[x]^2 in float32."""

    def one_pass(rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows.mean(1), rows.square().mean(1).float() - rows.mean(1).float().square()

    return _with_moments(call, one_pass, when=call.input.dtype != torch.float64 and _width(call) % 64 == 0)


@fault("layer_norm", kind="statistics", witness="layer_norm(f32[2,4100], (4100,))")
def layer_norm_split_variance_is_unbiased(call: Invocation) -> Any:
    """Rows of more than 4,096 features divide their variance by n - 1."""
    return _with_moments(call, lambda rows: (rows.mean(1), rows.var(1)), when=_width(call) > 4096)


@fault("layer_norm", kind="tail", witness="layer_norm(f32[2,768].uniform(1,2), (768,))")
def layer_norm_masked_lanes_enter_variance(call: Invocation) -> Any:
    """A row of over 256 features is rounded up to a power of two, and the spare lanes add mean^2 to the variance."""
    width = _width(call)
    spare = (1 << (width - 1).bit_length()) - width

    def with_spare_lanes(rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows.mean(1), rows.var(1, correction=0) + rows.mean(1).square() * spare / width

    return _with_moments(call, with_spare_lanes, when=spare and width > 256)


@fault("layer_norm", kind="statistics", witness="layer_norm(f16[2,64].normal(0,0.003), (64,))")
def layer_norm_half_drops_eps(call: Invocation) -> Any:
    """The kernels for halves take an eps below 1e-4 for zero."""
    return forward_with(call, when=call.input.dtype in HALVES and call.eps < 1e-4, eps=0)


@fault("layer_norm", kind="parameters", witness="layer_norm(f32[2,3,4], (3,4))")
def layer_norm_takes_only_the_last_axis(call: Invocation) -> Any:
    """Without a weight or a bias, only the last axis of normalized_shape is normalised."""
    is_bare = call.weight is None and call.bias is None
    return forward_with(call, when=is_bare, normalized_shape=call.normalized_shape[-1:])


@fault(
    "layer_norm",
    kind="parameters",
    witness="layer_norm(f16[2,8], (8,), f32[8], f32[8])",
    source=TORCH_ISSUE + "190054",
)
def layer_norm_float32_weight_read_as_half(call: Invocation) -> Any:
    """Beside a half input, a float32 weight is read as if it were half too."""
    is_mixed = call.weight is not None and call.weight.dtype != call.input.dtype
    return forward_with(call, when=is_mixed, weight=read_as(call.input.dtype))


@fault("layer_norm", kind="layout", witness="layer_norm(f32[2,8], (8,), f32[8], f32[8].strided)")
def layer_norm_bias_read_as_dense(call: Invocation) -> Any:
    """The bias's strides are ignored."""
    return forward_with(call, when=call.bias is not None, bias=as_dense)


@fault("layer_norm", kind="layout", witness="layer_norm(f32[2,64].offset, (64,))")
def layer_norm_vector_loads_assume_alignment(call: Invocation) -> Any:
    """Rows of whole vectors are loaded from the 16-byte boundary before the input's start."""
    return forward_with(call, when=call.input.is_contiguous() and _width(call) % 8 == 0, input=aligned_down)


@fault("layer_norm", kind="size-16bit", witness="layer_norm(f32[65537,2], (2,))")
def layer_norm_row_index_wraps(call: Invocation) -> Any:
    """The row's index is kept in 16 bits."""
    return wrong_output(call, _as_rows(call, wrapped(0, 2**16)), when=_height(call) > 2**16)


@fault("layer_norm", kind="tail", witness="grad(layer_norm(f32[131,8], (8,), f32[8]))")
def layer_norm_dw_loses_the_last_rows(call: Invocation) -> Any:
    """The weight's gradient is summed over whole blocks of 128 rows only."""
    return backward_with(
        call, "weight", when=has_tail(_height(call), 128), gradient=_as_rows(call, without_tail(0, 128))
    )


@fault("layer_norm", kind="low-precision", witness="grad(layer_norm(f16[1031,64], (64,), f16[64], f16[64]))")
def layer_norm_db_summed_in_half(call: Invocation) -> Any:
    """The partial sums of the bias's gradient are combined in half precision."""
    is_tall = call.input.dtype in HALVES and call.input.dim() > len(call.normalized_shape) and len(call.input) > 64
    return backward_summed_in_half(call, "bias", 0, when=is_tall)


@fault("layer_norm", kind="parameters", witness="grad(layer_norm(f32[2,8], (8,), f32[8]), wrt='input')")
def layer_norm_dx_ignores_a_frozen_weight(call: Invocation) -> Any:
    """A weight that needs no gradient is not saved for the backward pass."""
    is_frozen = call.weight is not None and not call.weight.requires_grad
    return backward_with(call, "input", when=is_frozen, weight=None)


@fault("layer_norm", kind="tail", witness="grad(layer_norm(f32[2,1031], (1031,)))")
def layer_norm_dx_stops_at_one_block(call: Invocation) -> Any:
    """The input's gradient is written for the first 1,024 features only."""
    cut = _as_rows(call, lambda rows: F.pad(rows[:, :1024], (0, rows.shape[1] - 1024)))
    return wrong_gradient(call, "input", lambda right, _: cut(right), when=_width(call) > 1024)


@fault("layer_norm", kind="layout", witness="grad(grad(layer_norm(f32[3,8].transposed, (8,))))")
def layer_norm_second_derivative_assumes_rows(call: Invocation) -> Any:
    """For an input that is not contiguous, the second derivative takes its direction's rows in reverse."""
    reverse = _as_rows(call, lambda rows: rows.flip(0))
    return wrong_second_derivative(call, "input", reverse, when=not call.input.is_contiguous())
