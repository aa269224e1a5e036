"""What the faulty vision operators share."""

from __future__ import annotations

from typing import Any

from opconform.operators.invocation import Invocation
from opconform.operators.tricks import output_shape


def scale_is_used(call: Invocation) -> bool:
    return call.scale_factor is not None and not call.args.get("recompute_scale_factor")


def by_size(call: Invocation) -> dict[str, Any]:
    """The changes that make coordinates follow the two sizes instead of scale_factor."""
    return {"size": output_shape(call)[2:], "scale_factor": None}


def is_image_mode(call: Invocation, *modes: str) -> bool:
    return call.input.dim() == 4 and call.mode in modes and not call.antialias
