"""What the faulty norms share."""

from __future__ import annotations

from opconform.operators.invocation import Invocation


def channels_in_group(call: Invocation) -> int:
    return int(call.input.shape[1] // call.num_groups)
