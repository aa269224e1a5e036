"""Group norm."""

from __future__ import annotations

from collections.abc import Mapping

from opconform.cases.model import Arguments, Call, Shape
from opconform.specs.base import Param, Spec, axis_names, integer, number, optional, reshaped, tensor


class GroupNorm(Spec):
    def __init__(self) -> None:
        affine = (Param("weight", optional(tensor), None), Param("bias", optional(tensor), None))
        params = (Param("input", tensor), Param("num_groups", integer), *affine, Param("eps", number, 1e-5))
        super().__init__("group_norm", "norm", params)

    def output_shape(self, args: Arguments) -> Shape | None:
        shape, groups = tuple(args["input"].shape), args["num_groups"]
        return shape if len(shape) >= 2 and groups > 0 and shape[1] % groups == 0 else None

    def extents(self, args: Arguments) -> dict[str, int]:
        batch, channels, *sizes = args["input"].shape
        groups = {"num_groups": args["num_groups"], "channels per group": channels // args["num_groups"]}
        return (
            {"batch": batch, **groups, **dict(zip(axis_names(len(sizes), len(sizes)), sizes))}
            if len(sizes) <= 3
            else {}
        )

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        batch, groups, width, *sizes = extents.values()
        channels = [groups * width]
        return reshaped(
            {**args, "num_groups": groups}, input=[batch, *channels, *sizes], weight=channels, bias=channels
        )

    def independent_axes(self, args: Arguments) -> int:
        return 2  # the channels, by whole groups

    def pieces(self, call: Call) -> int:
        return call.args["num_groups"] * (1 if set(call.differentiated) - {"input"} else call.input.shape[0])


SPECS = [GroupNorm()]
