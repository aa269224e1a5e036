"""Moving values between channels and pixels."""

from __future__ import annotations

from opconform.cases.model import Arguments, Shape
from opconform.specs.base import Param, Spec, integer, tensor


class Shuffle(Spec):
    def __init__(self, name: str, factor: str) -> None:
        super().__init__(name, "vision", (Param("input", tensor), Param(factor, integer)))
        self.factor = factor

    def output_shape(self, args: Arguments) -> Shape | None:
        shape, factor = tuple(args["input"].shape), args[self.factor]
        if len(shape) < 3 or factor < 1:
            return None
        *batch, channels, height, width = shape
        if self.name == "pixel_shuffle":
            fits = channels % factor**2 == 0
            return (*batch, channels // factor**2, height * factor, width * factor) if fits else None
        fits = height % factor == 0 and width % factor == 0
        return (*batch, channels * factor**2, height // factor, width // factor) if fits else None

    def independent_axes(self, args: Arguments) -> int:
        return len(args["input"].shape) - 3


SPECS = [Shuffle("pixel_shuffle", "upscale_factor"), Shuffle("pixel_unshuffle", "downscale_factor")]
