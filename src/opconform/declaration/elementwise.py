"""The declaration of an operator that treats each element by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opconform.declaration.axes import Independent
from opconform.declaration.operator import Operator
from opconform.declaration.params import Output, Param, Tensor


def elementwise(
    name: str,
    tensors: Sequence[str] = ("input",),
    params: Mapping[str, Param] | None = None,
    *,
    result_dtype: str | None = None,
    **details: Any,
) -> Operator:
    """Several `tensors` broadcast against each other. `params` follow them, and `details` go to `Operator`."""
    names = (tensors,) if isinstance(tensors, str) else tensors
    return Operator(
        name,
        params={**{each: Tensor("*elements", broadcasts=len(names) > 1) for each in names}, **(params or {})},
        results={"output": Output("*elements", result_dtype)},
        axes={"elements": Independent(ranks=(2, 1, 4, 3, 0))},
        **details,
    )
