"""Faulty batch norms and instance norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import (
    GITHUB,
    TORCH_ISSUE,
    as_dense,
    backward_with,
    cache_key,
    forward_with,
    has_empty_tensor,
    has_tail,
    is_channels_last,
    last_cached,
    read_as,
    without_tail,
    wrong_gradient,
    wrong_output,
)
from opconform.operators.variants import fault

TRACKING = "f32[2], f32[2].uniform(0.5,2)"


def _count(call: Invocation) -> int:
    """Of the values behind one mean."""
    return math.prod(call.input.shape[2:]) * (len(call.input) if call.op == "batch_norm" else 1)


def _wrong_update(call: Invocation, name: str, change: Callable[[Tensor], Tensor], *, when: object) -> Any:
    """A running statistic moves towards `change` of the batch's own."""
    result = call.correct()
    if when and name in call.updates and call.momentum and not has_empty_tensor(call):
        kept = (1 - call.momentum) * call.args[name].double()
        call.updates[name] = kept + call.momentum * change((call.updates[name] - kept) / call.momentum)
    return result


@fault(
    "instance_norm",
    kind="statistics",
    witness=f"instance_norm(f32[1,2,4], {TRACKING})",
    source=GITHUB + "kakaobrain/trident/pull/125",
)
def instance_norm_running_variance_is_biased(call: Invocation) -> Any:
    """The running variance takes the variance over n, not over n - 1."""
    return _wrong_update(call, "running_var", lambda variance: variance * (1 - 1 / _count(call)), when=True)


@fault(
    "instance_norm",
    kind="statistics",
    witness=f"instance_norm(f32[1,2,4], {TRACKING}, eps=0.5)",
    source=GITHUB + "flagos-ai/FlagGems/pull/4955",
)
def instance_norm_running_variance_gains_eps(call: Invocation) -> Any:
    """The variance is recovered from the saved root by adding eps, instead of subtracting it."""
    return _wrong_update(call, "running_var", lambda each: each + 2 * call.eps / (1 - 1 / _count(call)), when=True)


@fault("batch_norm", kind="statistics", witness=f"batch_norm(f32[2,2,2,2].channels_last, {TRACKING}, training=True)")
def batch_norm_channels_last_variance_is_biased(call: Invocation) -> Any:
    """The channels-last kernel leaves the correction out of the running variance."""
    is_affected = is_channels_last(call.input)
    return _wrong_update(call, "running_var", lambda variance: variance * (1 - 1 / _count(call)), when=is_affected)


@fault(
    "batch_norm",
    "instance_norm",
    kind="mutation",
    witness="batch_norm(f32[3,2], f32[2].strided, f32[2].uniform(0.5,2), training=True)",
)
def running_mean_updated_in_a_copy(call: Invocation) -> Any:
    """A running mean that is not contiguous is copied, and only the copy is updated."""
    result = call.correct()
    if call.updates and not call.running_mean.is_contiguous():
        del call.updates["running_mean"]
    return result


@fault("batch_norm", kind="low-precision", witness=f"batch_norm(bf16[3,2], {TRACKING}, training=True)")
def batch_norm_mean_saved_in_half(call: Invocation) -> Any:
    """A float32 running mean is updated from a mean that was rounded to the input's dtype."""
    is_mixed = call.running_mean is not None and call.running_mean.dtype != call.input.dtype
    return _wrong_update(call, "running_mean", lambda mean: mean.to(call.input.dtype).double(), when=is_mixed)


@fault(
    "batch_norm",
    kind="layout",
    witness=f"grad(batch_norm(f32[2,2,2,2].channels_last, {TRACKING}, f32[2]))",
    source=TORCH_ISSUE + "175189",
)
def batch_norm_dw_reads_channels_last_as_dense(call: Invocation) -> Any:
    """The weight's gradient reads a channels-last input as if it were contiguous."""
    return backward_with(call, "weight", when=is_channels_last(call.input), input=as_dense)


@fault(
    "batch_norm",
    kind="layout",
    witness=f"batch_norm(f32[1,2,2,2].channels_last.offset, {TRACKING})",
    source=TORCH_ISSUE + "174345",
)
def batch_norm_channels_last_drops_the_offset(call: Invocation) -> Any:
    """In evaluation, a channels-last input is read from one element before its start, if it has an offset."""
    x = call.input
    is_affected = not call.training and is_channels_last(x) and x.storage_offset() % 4
    return forward_with(
        call, when=is_affected, input=lambda x: x.as_strided(x.shape, x.stride(), x.storage_offset() - 1)
    )


@fault("batch_norm", kind="parameters", witness=f"grad(batch_norm(f16[3,2], {TRACKING}))")
def batch_norm_frozen_backward_trains(call: Invocation) -> Any:
    """In evaluation, the float16 backward pass is that of training."""
    is_affected = not call.training and call.input.dtype == torch.float16 and _count(call) > 1 and call.eps > 0
    return backward_with(call, "input", when=is_affected, training=True)


@fault("batch_norm", kind="parameters", witness=f"batch_norm(f16[3,2], {TRACKING})")
def batch_norm_float32_mean_read_as_half(call: Invocation) -> Any:
    """In evaluation, a float32 running mean is read in the input's dtype."""
    is_mixed = not call.training and call.running_mean is not None and call.running_mean.dtype != call.input.dtype
    return forward_with(call, when=is_mixed, running_mean=read_as(call.input.dtype))


@fault("batch_norm", kind="state", witness=f"batch_norm(f32[3,2], {TRACKING}); batch_norm(f32[3,2], {TRACKING})")
def batch_norm_keeps_folded_statistics(call: Invocation) -> Any:
    """Evaluation reuses the running variance of the last call that had the same shapes."""
    if call.training or call.running_var is None:
        return call.correct()
    return forward_with(call, when=True, running_var=last_cached(call, cache_key(call), call.running_var.clone()))


@fault(
    "batch_norm", kind="tail", witness="grad(batch_norm(bf16[1,19,2,2].channels_last, bias=bf16[19], training=True))"
)
def batch_norm_db_skips_the_last_channels(call: Invocation) -> Any:
    """In bfloat16 and channels-last, the bias's gradient is written for whole vectors of 16 channels only."""
    x = call.input
    is_affected = x.dtype == torch.bfloat16 and is_channels_last(x) and has_tail(x.shape[1], 16)
    return wrong_gradient(call, "bias", lambda right, _: without_tail(0, 16)(right), when=is_affected)


@fault("instance_norm", kind="parameters", witness=f"instance_norm(f32[1,2,4], {TRACKING}, use_input_stats=False)")
def instance_norm_ignores_running_statistics(call: Invocation) -> Any:
    """The input's own statistics are used even where the running ones are asked for."""
    is_affected = not call.use_input_stats and _count(call) > 1
    return forward_with(call, when=is_affected, use_input_stats=True, running_mean=None, running_var=None)


@fault("instance_norm", kind="special-values", witness="instance_norm(f32[2,2,8].spikes(nan))")
def instance_norm_drops_nan(call: Invocation) -> Any:
    """A plane that holds a NaN comes out as zeros."""
    return wrong_output(call, lambda right: right.masked_fill(right.isnan(), 0), when=True)
