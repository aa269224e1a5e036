"""Faulty cross entropies and NLL losses."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.loss.class_terms import NllTerms, by_class
from opconform.operators.loss.declared import has_probabilities, reduction_of
from opconform.operators.tricks import (
    GITHUB,
    HALVES,
    TORCH_ISSUE,
    as_dense,
    backward_with,
    forward_with,
    has_tail,
    is_channels_last,
    output_with,
    wrong_gradient,
    wrong_output,
)
from opconform.operators.variants import fault

BOTH = ("cross_entropy", "nll_loss")


def _classes(call: Invocation) -> int:
    return by_class(call.input).shape[1] if call.input.dim() else 0


def _names_classes(call: Invocation) -> bool:
    return not has_probabilities(call.args)


def _is_mean(call: Invocation) -> bool:
    return reduction_of(call.args) == "mean" and _names_classes(call)


@fault("cross_entropy", kind="shape-path", witness="grad(cross_entropy(bf16[1,32000], i64[1]))")
def cross_entropy_dx_lacks_the_softmax(call: Invocation) -> Any:
    """For a half with 32,000 classes or more, the gradient has only the target's term."""
    is_affected = call.input.dtype in HALVES and _classes(call) >= 32000 and _names_classes(call)
    return wrong_gradient(
        call, "input", lambda right, _: right * (right.abs() > right.abs().max() / 8), when=is_affected
    )


@fault("cross_entropy", kind="tail", witness="cross_entropy(f32[1,1031].spikes(9), i64[1].values(0))")
def cross_entropy_sum_skips_the_last_classes(call: Invocation) -> Any:
    """Classes after the last whole tile of 1,024 are left out of the softmax's sum, unless one is the target."""

    def masked(x: Tensor) -> Tensor:
        rows, target = x.clone(), call.target.long().clamp(0, x.shape[1] - 1)[:, None]
        rows[:, x.shape[1] // 1024 * 1024 :] = -math.inf
        return rows.scatter(1, target, x.gather(1, target))

    is_affected = call.input.dim() == 2 and _names_classes(call) and has_tail(_classes(call), 1024)
    return forward_with(call, when=is_affected and not call.label_smoothing, input=masked)


@fault("cross_entropy", kind="special-values", witness="cross_entropy(f32[1,3].values(-inf,1,2), i64[1].values(1))")
def cross_entropy_online_softmax_starts_masked(call: Invocation) -> Any:
    """A row that starts with -inf gives NaN, since the running maximum is subtracted from itself."""
    return forward_with(
        call, when=call.input.dim() == 2, input=lambda x: x.masked_fill(x[:, :1] == -math.inf, math.nan)
    )


@fault("cross_entropy", kind="special-values", witness="cross_entropy(f32[1,3].normal(-200,1), i64[1])")
def cross_entropy_maximum_starts_at_zero(call: Invocation) -> Any:
    """The running maximum starts at zero, so the exponentials of very negative logits all underflow."""
    underflows = call.input.numel() and call.input.dtype != torch.float64 and call.input.max() < -104
    return wrong_output(call, lambda right: right - math.inf, when=underflows)


@fault(
    "cross_entropy",
    kind="parameters",
    witness="cross_entropy(f32[2,3], i64[2].values(0,-100), label_smoothing=0.2)",
    source=TORCH_ISSUE + "73205",
)
def cross_entropy_smooths_over_ignored_samples(call: Invocation) -> Any:
    """The smoothing's term is averaged over all samples, the ignored ones too."""

    def averaged(right: Tensor) -> Tensor:
        ignored = (call.target == call.ignore_index).double().mean()
        return right - call.label_smoothing * ignored * output_with(call, label_smoothing=1.0)

    return wrong_output(call, averaged, when=_is_mean(call) and call.label_smoothing and call.weight is None)


@fault(
    "cross_entropy",
    kind="parameters",
    witness="grad(cross_entropy(f32[2,3], i64[2], reduction='none'))",
    source=GITHUB + "linkedin/Liger-Kernel/issues/968",
)
def cross_entropy_dx_takes_the_first_gradient(call: Invocation) -> Any:
    """Without a reduction, every sample's gradient is scaled by the first sample's incoming gradient."""
    return backward_with(call, "input", when=True, gradient=lambda g: g.flatten()[0].expand(g.shape))


@fault(
    "cross_entropy",
    kind="parameters",
    witness="grad(cross_entropy(f32[2,3], f32[2,3].uniform(0,1), f32[3].uniform(0.25,2)), wrt='input')",
)
def cross_entropy_soft_dx_ignores_the_weight(call: Invocation) -> Any:
    """With probabilities as targets, the backward pass leaves the classes' weights out."""
    return backward_with(call, "input", when=has_probabilities(call.args) and call.weight is not None, weight=None)


@fault(*BOTH, kind="layout", witness="grad(nll_loss(f32[8,5], i64[8].strided))", source=TORCH_ISSUE + "72120")
def nll_backward_reads_the_target_as_dense(call: Invocation) -> Any:
    """The backward pass ignores the target's strides."""
    is_affected = _names_classes(call) and not call.target.is_contiguous()
    return backward_with(
        call, "input", when=is_affected, target=lambda each: as_dense(each).clamp(0, _classes(call) - 1)
    )


@fault(*BOTH, kind="parameters", witness="nll_loss(f32[1,3,2], i64[1,2], f32[3].uniform(2,3))")
def nll_image_mean_divides_by_the_count(call: Invocation) -> Any:
    """For an image, a weighted mean is divided by the number of samples instead of by their weights."""

    def rescaled(right: Tensor) -> Tensor:
        count = NllTerms.divisor_of({**call.args, "weight": None}).value
        return right * NllTerms.divisor_of(call.args).value / count

    return wrong_output(call, rescaled, when=_is_mean(call) and call.weight is not None and call.input.dim() > 2)


@fault(*BOTH, kind="parameters", witness="nll_loss(f32[2,3], i64[2].values(0,1), ignore_index=0)")
def nll_ignore_index_zero_is_unset(call: Invocation) -> Any:
    """An ignore_index of 0 is taken for none."""
    return forward_with(call, when=call.ignore_index == 0, ignore_index=-100)


@fault(*BOTH, kind="degenerate", witness="grad(nll_loss(f32[2,3], i64[2].values(-100)))")
def nll_all_ignored_gradient_is_nan(call: Invocation) -> Any:
    """Where every sample is ignored, the gradient is divided by their count of zero."""
    is_affected = _is_mean(call) and bool((call.target == call.ignore_index).all())
    return wrong_gradient(call, "input", lambda right, _: right / 0, when=is_affected)


@fault("nll_loss", kind="size-16bit", witness="nll_loss(f32[1,65537], i64[1].values(65536))")
def nll_class_index_wraps(call: Invocation) -> Any:
    """The class is kept in 16 bits."""
    return forward_with(call, when=_classes(call) > 2**16, target=lambda each: each.where(each < 0, each % 2**16))


@fault("nll_loss", kind="layout", witness="nll_loss(f16[1,3,2,2].channels_last, i64[1,2,2], reduction='none')")
def nll_unreduced_image_read_as_dense(call: Invocation) -> Any:
    """Without a reduction, a channels-last half is read as if it were contiguous."""
    is_affected = reduction_of(call.args) == "none" and call.input.dtype in HALVES and is_channels_last(call.input)
    return forward_with(call, when=is_affected, input=as_dense)
