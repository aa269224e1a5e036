"""Moving values between channels and pixels."""

from __future__ import annotations

from collections.abc import Mapping

from opconform.cases.model import Arguments, Shape
from opconform.specs.base import Param, Spec, axis_names, integer, reshaped, tensor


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

    def _units(self, args: Arguments) -> dict[str, int]:
        """What each extent must be a multiple of, and is counted in."""
        factor = max(args[self.factor], 1)
        units = {"channels": factor**2} if self.name == "pixel_shuffle" else {"height": factor, "width": factor}
        return {label: units.get(label, 1) for label in axis_names(len(args["input"].shape), 2)}

    def extents(self, args: Arguments) -> dict[str, int]:
        sizes = {label: size // unit for (label, unit), size in zip(self._units(args).items(), args["input"].shape)}
        return {**sizes, self.factor: args[self.factor]}

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        args = {**args, self.factor: extents[self.factor]}
        return reshaped(args, input=[extents[label] * unit for label, unit in self._units(args).items()])

    def independent_axes(self, args: Arguments) -> int:
        return len(args["input"].shape) - 3


SPECS = [Shuffle("pixel_shuffle", "upscale_factor"), Shuffle("pixel_unshuffle", "downscale_factor")]
