"""torch's other names for pooling."""

from __future__ import annotations

from functools import partial
from typing import Any

from opconform.operators.spellings import Found, Spellings, bound

_MAX_POOLS = [f"{kind}max_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)]


def _with_indices(op: str, /, *args: Any, **kwargs: Any) -> Found:
    return op, {**bound(op, *args, **kwargs)[1], "return_indices": True}


SPELLINGS = Spellings(
    r"pool",
    functional={f"{op}_with_indices": partial(_with_indices, op) for op in _MAX_POOLS},
    native={
        **{op: partial(_with_indices, op) for op in _MAX_POOLS if op.startswith("adaptive")},
        **{f"_adaptive_avg_pool{rank}d": partial(bound, f"adaptive_avg_pool{rank}d") for rank in (2, 3)},
    },
    composites=("lp_pool1d", "lp_pool2d", "lp_pool3d", "local_response_norm"),
)
