"""torch's other names for pooling."""

from __future__ import annotations

from functools import partial
from typing import Any

from opconform.operators.spellings import Found, Spellings, bound

_MAX_POOLS = [f"{kind}max_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)]


def _with_indices(op: str, /, *args: Any, **kwargs: Any) -> Found:
    return op, {**bound(op, *args, **kwargs)[1], "return_indices": True}


def _unpool(op: str, /, input: Any, indices: Any, output_size: Any, stride: Any = None, padding: Any = None) -> Found:
    """The kernel knows only its output's size, so this finds windows that give it."""
    axes = [(size, int(out)) for size, out in zip(input.shape[-len(output_size) :], output_size)]
    strides = [max(out // max(size, 1), 1) for size, out in axes]
    spans = [out - (size - 1) * step for (size, out), step in zip(axes, strides)]
    paddings = [max(2 - span, 0) // 2 for span in spans]
    kernels = [span + 2 * each for span, each in zip(spans, paddings)]
    return bound(op, input, indices, tuple(kernels), tuple(strides), tuple(paddings))


SPELLINGS = Spellings(
    r"pool",
    functional={f"{op}_with_indices": partial(_with_indices, op) for op in _MAX_POOLS},
    native={
        **{op: partial(_with_indices, op) for op in _MAX_POOLS if op.startswith("adaptive")},
        **{f"_adaptive_avg_pool{rank}d": partial(bound, f"adaptive_avg_pool{rank}d") for rank in (2, 3)},
        **{f"max_unpool{rank}d": partial(_unpool, f"max_unpool{rank}d") for rank in (2, 3)},
    },
    composites=("local_response_norm",),
)
