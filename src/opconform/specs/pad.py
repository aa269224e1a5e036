"""Padding."""

from __future__ import annotations

from opconform.cases.model import Arguments, Shape
from opconform.specs.base import Param, Spec, input_dimensions, integers, number, optional, tensor, text


class Pad(Spec):
    def __init__(self, name: str, *params: Param) -> None:
        super().__init__(name, "pad", (Param("input", tensor), Param("pad", integers), *params))
        self._default_value = params[-1].default
        self.kin, self.modes = "pad", {"mode": ("constant", "replicate", "reflect", "circular")}

    def drop_redundant(self, args: Arguments) -> None:
        if str(args["value"]) == "0":  # not -0.0
            args["value"] = self._default_value

    def output_shape(self, args: Arguments) -> Shape | None:
        shape, pad = list(args["input"].shape), args["pad"]
        if len(pad) % 2 or len(pad) > 2 * len(shape):
            return None
        for position, amount in enumerate(pad):
            shape[-1 - position // 2] += amount
        return tuple(shape) if min(shape, default=0) >= 0 else None

    def dimensions(self, args: Arguments) -> dict[str, list[tuple[str, int]]]:
        return input_dimensions(args, max(len(args["pad"]) // 2, len(args["input"].shape) - 2))

    def independent_axes(self, args: Arguments) -> int:
        return len(args["input"].shape) - len(args["pad"]) // 2


SPECS = [
    Pad("pad", Param("mode", text, "constant"), Param("value", optional(number), None)),
    Pad("constant_pad_nd", Param("value", number, 0)),
]
