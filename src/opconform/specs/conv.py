"""Convolutions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from opconform.cases.model import Arguments, Call, Shape
from opconform.specs.base import (
    Param,
    Spec,
    axes,
    axis_names,
    collapse,
    integer,
    optional,
    per_axis,
    reshaped,
    tensor,
    window_count,
)

TENSORS = (Param("input", tensor), Param("weight", tensor))


class Conv(Spec):
    def __init__(self, rank: int, *, transposed: bool = False) -> None:
        each = axes(rank)

        def padding(value: Any) -> Any:
            return value if isinstance(value, str) and not transposed else each(value)

        dilation, groups = Param("dilation", each, 1), Param("groups", integer, 1)
        rest = (Param("output_padding", each, 0), groups, dilation) if transposed else (dilation, groups)
        first = (Param("bias", optional(tensor), None), Param("stride", each, 1), Param("padding", padding, 0))
        super().__init__(f"conv{'_transpose' if transposed else ''}{rank}d", "conv", (*TENSORS, *first, *rest))
        self.transposed = transposed
        self._rank = rank

    def rank(self, args: Arguments) -> int:
        return self._rank

    def output_shape(self, args: Arguments) -> Shape | None:
        rank, shape, weight = self.rank(args), tuple(args["input"].shape), tuple(args["weight"].shape)
        if len(weight) != rank + 2 or len(shape) - rank not in (1, 2):
            return None
        sizes, padding = shape[-rank:], args["padding"]
        arguments = (args["stride"], 0 if isinstance(padding, str) else padding, args["dilation"])
        strides, pads, dilations = (per_axis(value, rank) for value in arguments)
        extra = per_axis(args.get("output_padding", 0), rank)
        if any(len(values) != rank for values in (strides, pads, dilations, extra)) or min(strides) < 1:
            return None
        windows = list(zip(sizes, weight[2:], strides, pads, dilations))
        if self.transposed:
            sizes = tuple((n - 1) * s - 2 * p + d * (k - 1) + 1 + e for (n, k, s, p, d), e in zip(windows, extra))
        elif padding != "same":
            sizes = tuple(window_count(*window) for window in windows)
        channels = weight[1] * args["groups"] if self.transposed else weight[0]
        return (*shape[: -rank - 1], channels, *sizes) if min(channels, *sizes) >= 0 else None

    def terms(self, args: Arguments) -> int:
        weight = args["weight"].shape
        return (weight[0] // max(args["groups"], 1) if self.transposed else weight[1]) * math.prod(weight[2:])

    def independent_axes(self, args: Arguments) -> int:
        return len(args["input"].shape) - self.rank(args) - 1

    def extents(self, args: Arguments) -> dict[str, int]:
        rank, shape, weight, groups = self.rank(args), args["input"].shape, args["weight"].shape, args["groups"]
        channels = (weight[0] // groups, weight[1]) if self.transposed else (weight[1], weight[0] // groups)
        names = axis_names(rank, rank)
        return {
            **({"batch": shape[0]} if len(shape) > rank + 1 else {}),
            "groups": groups,
            **dict(zip(("input channels", "output channels"), channels)),  # in each group
            **{f"kernel {name}": size for name, size in zip(names, weight[2:])},
            **dict(zip(names, shape[-rank:])),
        }

    def resized(self, args: Arguments, extents: Mapping[str, int]) -> Arguments:
        rank, sizes = self.rank(args), list(extents.values())
        *batch, groups, inputs, outputs = sizes[: -2 * rank]
        channels = (groups * inputs, outputs) if self.transposed else (groups * outputs, inputs)
        shape, weight = (*batch, groups * inputs, *sizes[-rank:]), (*channels, *sizes[-2 * rank : -rank])
        return reshaped({**args, "groups": groups}, input=shape, weight=weight, bias=[groups * outputs])

    def cuts_rows(self, args: Arguments) -> bool:
        """Whether a forward reference can also be cut along the first spatial axis."""
        return bool(self.independent_axes(args)) and not self.transposed and not isinstance(args["padding"], str)

    def pieces(self, call: Call) -> int:
        if call.grad is None and call.output_shape and self.cuts_rows(call.args):
            return call.output_shape[0] * call.output_shape[2] // max(call.args["weight"].shape[2], 1)
        return 1 if set(call.differentiated) - {"input"} else super().pieces(call)

    def scratch(self, args: Arguments) -> float:
        weight = args["weight"].shape  # the unfolded input
        return math.prod(weight[2:]) if self.transposed else math.prod(weight[1:]) * args["groups"] / max(weight[0], 1)


class NpuConvolution(Conv):
    """torch_npu's convolution: conv2d or conv3d by the weight's rank."""

    def __init__(self) -> None:
        super().__init__(0)
        self.name, self.kin = "npu_convolution", "conv"
        spatial = (Param("stride", axes(0), 1), Param("padding", axes(0), 0), Param("dilation", axes(0), 1))
        self.params = (*TENSORS, Param("bias", optional(tensor), None), *spatial, Param("groups", integer, 1))

    def rank(self, args: Arguments) -> int:
        return 3 if len(args["weight"].shape) == 5 else 2

    def drop_redundant(self, args: Arguments) -> None:
        for name in ("stride", "padding", "dilation"):
            args[name] = collapse(args[name], self.rank(args))


SPECS = [Conv(rank, transposed=transposed) for transposed in (False, True) for rank in (1, 2, 3)] + [NpuConvolution()]
