"""torch's and torch_npu's other names for padding."""

from __future__ import annotations

from functools import partial
from typing import Any

from opconform.operators.spellings import Found, Spellings, bound


def _edge_pad(mode: str, rank: int, /, input: Any, padding: Any) -> Found:
    return bound("pad", input, (padding,) * 2 * rank if isinstance(padding, int) else padding, mode)


SPELLINGS = Spellings(
    r"pad\dd|constant_pad|^pad$",
    native={
        "npu_pad": lambda input, paddings: bound("constant_pad_nd", input, paddings),
        **{f"reflection_pad{rank}d": partial(_edge_pad, "reflect", rank) for rank in (1, 2, 3)},
        **{f"replication_pad{rank}d": partial(_edge_pad, "replicate", rank) for rank in (1, 2, 3)},
        "_pad_circular": lambda input, pad: bound("pad", input, pad, "circular"),
    },
    composites=("stft",),
)
