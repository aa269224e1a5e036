"""Padding."""

from __future__ import annotations

from typing import Any

from opconform.cases.model import Arguments, Shape
from opconform.declaration import (
    FLOATS,
    FP8,
    INTEGERS,
    Choice,
    Computed,
    Dtypes,
    Independent,
    Number,
    Operator,
    Output,
    Param,
    Tensor,
    Windowed,
)
from opconform.declaration.axes import axis_names
from opconform.declaration.binding import Binding, Slot
from opconform.declaration.operator import COPY_DATA
from opconform.declaration.readers import integers


def _padded(args: Arguments, axes: dict[str, Shape]) -> Shape | None:
    befores, afters = args["pad"][-2::-2], args["pad"][::-2]
    if len(args["pad"]) % 2:
        return None
    return tuple(before + size + after for before, size, after in zip(befores, axes["space"], afters))


class Pad(Operator):
    def __init__(self, name: str, params: dict[str, Param], **details: Any) -> None:
        super().__init__(
            name,
            params={"input": Tensor("*leading *space"), "pad": Param(integers, least=0), **params},
            results={"output": Output("*leading *padded")},
            axes={
                "leading": Independent(),
                "space": Windowed(ranks=lambda args: len(args["pad"]) // 2),
                "padded": Computed(_padded),
            },
            dtypes={"T": Dtypes((*FLOATS, *INTEGERS), optional=("bool", *FP8))},
            data=COPY_DATA,
            kin="pad",
            **details,
        )

    def drop_redundant(self, args: Arguments) -> None:
        if str(args["value"]) == "0":  # not -0.0
            args["value"] = self.default_of("value")

    def equivalent(self, args: Arguments) -> tuple[str, Arguments] | None:
        if self.name != "pad":
            return "pad", args
        constant = {"input": args["input"], "pad": args["pad"], "value": 0 if args["value"] is None else args["value"]}
        return ("constant_pad_nd", constant) if args["mode"] == "constant" else None

    def extent_names(self, args: Arguments, binding: Binding) -> dict[Slot, str]:
        """Those of an image, whichever of its axes are padded."""
        slots = [slot for (slot,) in binding.arrangement.dimensions["input"]]
        return dict(zip(slots, axis_names(len(slots), max(len(args["pad"]) // 2, len(slots) - 2))))


_MODES = ("constant", "replicate", "reflect", "circular")
OPERATORS = [
    Pad("pad", {"mode": Choice(_MODES, "constant"), "value": Number(None)}),
    Pad("constant_pad_nd", {"value": Number(0)}, torch="torch.constant_pad_nd"),
]
