"""Faulty RMS norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.registry import get_reference
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    as_dense,
    backward_with,
    forward_with,
    has_tail,
    without_tail,
    wrong_output,
)
from opconform.operators.variants import fault


def _width(call: Invocation) -> int:
    return math.prod(call.normalized_shape)


def _with_root(call: Invocation, root: Callable[[Tensor, float], Tensor], *, when: object) -> Any:
    """`root` gives each row's divisor, from the rows and eps."""

    def normalised(right: Tensor) -> Tensor:
        rows, eps = call.input.double().reshape(-1, _width(call)), get_reference(call.op).settled(call.args)["eps"]
        y = (rows / root(rows, eps)[:, None]).view(right.shape)
        return y if call.weight is None else y * call.weight

    return wrong_output(call, normalised, when=when)


@fault(
    "rms_norm",
    kind="low-precision",
    witness="rms_norm(f16[1,8].uniform(200,300), (8,))",
    source=GITHUB + "nntrainer/nntrainer/issues/3935",
)
def rms_norm_squares_overflow_float16(call: Invocation) -> Any:
    """The sum of squares is infinite once it passes the range of float16."""

    def root(rows: Tensor, eps: float) -> Tensor:
        total = rows.square().sum(1)
        return (total.masked_fill(total > 65504, math.inf) / _width(call) + eps).sqrt()

    return _with_root(call, root, when=call.input.dtype == torch.float16)


@fault(
    "rms_norm",
    kind="statistics",
    witness="rms_norm(f16[2,8].normal(0,0.003), (8,), eps=1e-06)",
    source=GITHUB + "nntrainer/nntrainer/pull/4318",
)
def rms_norm_float16_raises_eps(call: Invocation) -> Any:
    """In float16, an eps is raised to 1e-4, so that it survives in that type."""
    return forward_with(call, when=call.input.dtype == torch.float16 and (call.eps or 1) < 1e-4, eps=1e-4)


@fault("rms_norm", kind="parameters", witness="rms_norm(f32[2,8].normal(0,0.003), (8,))")
def rms_norm_default_eps_is_fixed(call: Invocation) -> Any:
    """Without an eps, 1e-6 is taken instead of that of the dtype."""
    return forward_with(call, when=call.eps is None, eps=1e-6)


@fault("rms_norm", kind="statistics", witness="rms_norm(bf16[2,8].normal(0,0.003), (8,), eps=1e-05)")
def rms_norm_eps_outside_the_root(call: Invocation) -> Any:
    """The kernels for halves add eps to the root, instead of under it."""
    return _with_root(call, lambda rows, eps: rows.square().mean(1).sqrt() + eps, when=call.input.dtype in HALVES)


@fault("rms_norm", kind="tail", witness="rms_norm(bf16[1,4400], (4400,))")
def rms_norm_long_row_drops_its_tail(call: Invocation) -> Any:
    """A row of more than one tile of 4,096 leaves the last part of a tile out of its sum."""

    def root(rows: Tensor, eps: float) -> Tensor:
        return (without_tail(1, 4096)(rows).square().mean(1) + eps).sqrt()

    return _with_root(call, root, when=has_tail(_width(call), 4096))


@fault(
    "rms_norm",
    kind="layout",
    witness="grad(rms_norm(f32[3,8], (8,), f32[8]), transposed)",
    source=GITHUB + "flagos-ai/FlagGems/pull/1084",
)
def rms_norm_gradient_read_as_dense(call: Invocation) -> Any:
    """The backward pass ignores the strides of the incoming gradient."""
    return backward_with(call, "input", when=True, gradient=as_dense)


@fault(
    "rms_norm",
    kind="layout",
    witness="rms_norm(f16[1,2,3,8].permuted(0,2,1,3), (8,))",
    source=GITHUB + "torch-spyre/torch-spyre/issues/1781",
)
def rms_norm_heads_read_as_dense(call: Invocation) -> Any:
    """A float16 input of four dimensions is taken for contiguous if its last one is."""
    x = call.input
    return forward_with(call, when=x.dtype == torch.float16 and x.dim() == 4 and x.stride(-1) == 1, input=as_dense)
