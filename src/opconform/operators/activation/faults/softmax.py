"""Faulty softmaxes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.operators.algorithms import working
from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    TORCH_PULL,
    Change,
    as_dense,
    backward_with,
    forward_with,
    has_tail,
    stale,
    wrapped,
    wrong_gradient,
    wrong_output,
)
from opconform.operators.variants import fault

BOTH = ("softmax", "log_softmax")


def _width(call: Invocation) -> int:
    return call.input.shape[call.dim] if -call.input.dim() <= call.dim < call.input.dim() else 1


def _is_last(call: Invocation) -> bool:
    return call.dim in (-1, call.input.dim() - 1)


def _rows(call: Invocation, tensor: Tensor) -> Tensor:
    return torch.atleast_1d(tensor).movedim(call.dim, -1)


def _by_rows(call: Invocation, change: Callable[[Tensor, Tensor], Tensor], *, when: object) -> Any:
    """`change` gets the logits and the right result, each with its rows along the last dimension."""

    def changed(right: Tensor) -> Tensor:
        logits = _rows(call, working(call.input.to(right.dtype)))
        return change(logits, _rows(call, right)).movedim(-1, call.dim).reshape(right.shape)

    return wrong_output(call, changed, when=when)


def _top(rows: Tensor) -> Tensor:
    return rows.amax(-1, keepdim=True)


def _total(rows: Tensor) -> Tensor:
    return rows.sum(-1, keepdim=True)


def _with_parts(call: Invocation, *, when: object, top: Change = _top, total: Change = _total) -> Any:
    """`top` gives each row's shift, and `total` the sum of its exponentials."""

    def formula(logits: Tensor, _: Tensor) -> Tensor:
        shifted = logits - top(logits)
        divisor = total(shifted.exp())
        return shifted - divisor.log() if call.op == "log_softmax" else shifted.exp() / divisor

    return _by_rows(call, formula, when=when)


@fault(
    *BOTH, kind="low-precision", witness="log_softmax(f32[4,3].uniform(-1e7,-9999999), 1)", source=TORCH_ISSUE + "38839"
)
def softmax_adds_the_maximum_to_the_logarithm(call: Invocation) -> Any:
    """It subtracts max + log(sum) in one step, so a large maximum swallows the logarithm."""

    def formula(logits: Tensor, _: Tensor) -> Tensor:
        logarithms = logits - logits.logsumexp(-1, keepdim=True)
        return logarithms if call.op == "log_softmax" else logarithms.exp()

    return _by_rows(call, formula, when=True)


@fault(
    "log_softmax", kind="special-values", witness="log_softmax(f32[2].values(0,-200), 0)", source=TORCH_PULL + "95091"
)
def log_softmax_is_the_log_of_softmax(call: Invocation) -> Any:
    """A probability that underflows gives minus infinity."""
    return _by_rows(call, lambda logits, _: logits.softmax(-1).log(), when=True)


@fault(*BOTH, kind="special-values", witness="softmax(f16[2,5,3].normal(-200,2), 1)")
def softmax_inner_maximum_starts_at_zero(call: Invocation) -> Any:
    """Along any dimension but the last, the running maximum of halves starts at zero."""
    is_hit = call.input.dtype in HALVES and not _is_last(call)
    return _with_parts(call, top=lambda rows: _top(rows).clamp(min=0), when=is_hit)


@fault(*BOTH, kind="tail", witness="softmax(f32[2,2053].spikes(200), 1)")
def softmax_maximum_of_the_first_tile(call: Invocation) -> Any:
    """The maximum comes from the first 2,048 logits only, so a far larger one after them overflows."""
    return _with_parts(call, top=lambda rows: _top(rows[..., :2048]), when=_width(call) > 2048)


@fault(*BOTH, kind="tail", witness="softmax(f16[3,4097], 1)")
def softmax_split_sum_loses_the_tail(call: Invocation) -> Any:
    """For halves in rows of over 4,096, the sum leaves out what follows the last whole vector of 8."""
    width = _width(call)
    is_hit = call.input.dtype in HALVES and width > 4096 and has_tail(width, 8)
    return _with_parts(call, total=lambda rows: _total(rows[..., : width // 8 * 8]), when=is_hit)


@fault(*BOTH, kind="low-precision", witness="softmax(bf16[2,1031], 1)")
def softmax_partial_sums_in_half(call: Invocation) -> Any:
    """The sums of a long row's tiles are added up in the input's half dtype."""

    def total(rows: Tensor) -> Tensor:
        first, *others = (_total(tile).to(call.input.dtype) for tile in rows.tensor_split(16, -1))
        return sum(others, first).float()

    return _with_parts(call, total=total, when=call.input.dtype in HALVES and _width(call) > 1024)


@fault(
    *BOTH,
    kind="special-values",
    witness="softmax(f32[1,1040].values(-inf,-inf,-inf,-inf,1), 1)",
    source=GITHUB + "flashinfer-ai/flashinfer/pull/1178",
)
def softmax_online_masked_start_gives_nan(call: Invocation) -> Any:
    """A long row whose first vector is masked in full is rescaled by exp(-inf + inf)."""

    def spoilt(logits: Tensor, right: Tensor) -> Tensor:
        return right.masked_fill(_top(logits[..., :4]) == -math.inf, math.nan)

    return _by_rows(call, spoilt, when=_width(call) > 1024)


@fault(
    *BOTH,
    kind="special-values",
    witness="softmax(f32[4].values(-inf), 0)",
    source=GITHUB + "tenstorrent/tt-metal/issues/56056",
)
def softmax_masked_row_is_uniform(call: Invocation) -> Any:
    """Minus infinity becomes the lowest number, so a row that is masked in full gives equal shares instead of NaN."""
    return _by_rows(call, lambda logits, right: right.where(_top(logits) != -math.inf, 1 / _width(call)), when=True)


@fault(*BOTH, kind="layout", witness="log_softmax(f32[3,4], 0)", source=GITHUB + "flagos-ai/FlagGems/issues/4995")
def softmax_short_rows_taken_as_contiguous(call: Invocation) -> Any:
    """The kernel for rows of up to 64 takes neighbours in memory for a row, whatever the dimension."""
    function, width = getattr(F, call.op), _width(call)

    def along_memory(right: Tensor) -> Tensor:
        return function(call.input.double().reshape(-1, width), -1).view(right.shape)

    return wrong_output(call, along_memory, when=width <= 64 and not _is_last(call))


@fault(*BOTH, kind="layout", witness="softmax(f32[2,3], 0, out=f32[2,3].transposed)", source=TORCH_ISSUE + "75923")
def softmax_out_written_as_dense(call: Invocation) -> Any:
    """The strides of `out` are ignored."""
    if call.out is None or call.out.is_contiguous():
        return call.correct()
    call.out.as_strided((call.out.numel(),), (1,)).copy_(call.correct().flatten())
    return call.out


@fault(*BOTH, kind="parameters", witness="softmax(f16[2,8], 1, dtype=f32)")
def softmax_casts_afterwards(call: Invocation) -> Any:
    """`dtype=` casts the result instead of the input."""
    is_cast = call.dtype not in (None, call.input.dtype) and call.input.is_floating_point()
    return wrong_output(call, lambda _: call.wide(dtype=None).to(call.input.dtype), when=is_cast)


@fault(*BOTH, kind="size-16bit", witness="softmax(f32[65537,2], 1)")
def softmax_row_index_wraps(call: Invocation) -> Any:
    """The row's index is kept in 16 bits."""
    width = _width(call)
    is_tall = call.input.numel() > 2**16 * width
    return _by_rows(call, lambda _, right: wrapped(0, 2**16)(right.reshape(-1, width)).view(right.shape), when=is_tall)


@fault(*BOTH, kind="state", witness="softmax(f32[4,4], 0); softmax(f32[4,4], 1)")
def softmax_plan_key_omits_dim(call: Invocation) -> Any:
    """The dimension is part of a cached plan, and not of its key."""
    return forward_with(call, when=True, dim=stale(call, "dim"))


@fault(*BOTH, kind="layout", witness="grad(softmax(bf16[3,4], 1), transposed)")
def softmax_bfloat16_gradient_read_as_dense(call: Invocation) -> Any:
    """The backward kernel for bfloat16 ignores the strides of the incoming gradient."""
    return backward_with(call, "input", when=call.input.dtype == torch.bfloat16, gradient=as_dense)


@fault(*BOTH, kind="tail", witness="grad(log_softmax(f16[2,1100], 1), uniform(0,1))")
def softmax_backward_sums_whole_tiles(call: Invocation) -> Any:
    """For halves, the backward pass's sum along the row leaves out what follows the last whole tile of 1,024."""
    width = _width(call)

    def without_tail(right: Tensor, incoming: Tensor) -> Tensor:
        y, g = _rows(call, call.wide().detach()), _rows(call, incoming.double())
        shares, terms = (y.exp(), g) if call.op == "log_softmax" else (y, y * g)
        return right + (shares * _total(terms[..., width // 1024 * 1024 :])).movedim(-1, call.dim)

    return wrong_gradient(call, "input", without_tail, when=call.input.dtype in HALVES and has_tail(width, 1024))


@fault("log_softmax", kind="special-values", witness="grad(log_softmax(f32[3].values(-inf,0,1), 0))")
def log_softmax_gradient_nan_at_masks(call: Invocation) -> Any:
    """The backward pass divides by the probability, which is zero under a mask."""
    return wrong_gradient(
        call, "input", lambda right, _: right.masked_fill(call.input == -math.inf, math.nan), when=True
    )
