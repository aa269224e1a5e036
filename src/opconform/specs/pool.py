"""Average and max pooling, fixed and adaptive."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from opconform.cases.model import Arguments, Shape
from opconform.specs.base import (
    Param,
    Spec,
    axes,
    collapse,
    flag,
    input_dimensions,
    integer,
    optional,
    per_axis,
    tensor,
    window_count,
)

RETURN_INDICES = Param("return_indices", flag, False)


class Pool(Spec):
    def __init__(self, name: str, rank: int, params: Sequence[Param]) -> None:
        super().__init__(f"{name}{rank}d", "pool", (Param("input", tensor), *params))
        self.rank = rank
        self.is_max = "max" in name

    def dimensions(self, args: Arguments) -> dict[str, list[tuple[str, int]]]:
        return input_dimensions(args, self.rank)

    def independent_axes(self, args: Arguments) -> int:
        return len(args["input"].shape) - self.rank

    def output_shape(self, args: Arguments) -> Shape | None:
        shape = tuple(args["input"].shape)
        sizes = self.pooled(shape[-self.rank :], args) if len(shape) > self.rank else None
        return None if sizes is None or min(sizes) < 0 else (*shape[: -self.rank], *sizes)

    def pooled(self, sizes: Shape, args: Arguments) -> Shape | None:
        raise NotImplementedError


class WindowPool(Pool):
    def __init__(self, kind: str, rank: int) -> None:
        each = axes(rank)
        params = [Param("kernel_size", each), Param("stride", optional(each), None), Param("padding", each, 0)]
        ceil_mode = Param("ceil_mode", flag, False)
        if kind == "max":
            params += [Param("dilation", each, 1), ceil_mode, RETURN_INDICES]
        else:
            params += [ceil_mode, Param("count_include_pad", flag, True)]
            params += [Param("divisor_override", optional(integer), None)] * (rank > 1)
        super().__init__(f"{kind}_pool", rank, params)

    def drop_redundant(self, args: Arguments) -> None:
        if args["stride"] in ((), args["kernel_size"]):
            args["stride"] = None

    def windows(self, args: Arguments) -> list[tuple[int, int, int, int]]:
        """Kernel, stride, padding and dilation along each axis."""
        stride = args["kernel_size"] if args["stride"] is None else args["stride"]
        values = (args["kernel_size"], stride, args["padding"], args.get("dilation", 1))
        return list(zip(*(per_axis(value, self.rank) for value in values)))

    def pooled(self, sizes: Shape, args: Arguments) -> Shape | None:
        windows = self.windows(args)
        if len(windows) != self.rank or any(stride < 1 for _, stride, _, _ in windows):
            return None
        return tuple(window_count(size, *window, args["ceil_mode"]) for size, window in zip(sizes, windows))

    def terms(self, args: Arguments) -> int:
        return math.prod(per_axis(args["kernel_size"], self.rank))

    def has_empty_window(self, args: Arguments) -> bool:
        """Whether dilation makes some window step over the whole input."""
        shape = self.output_shape(args) if args.get("dilation", 1) != 1 else None
        if shape is None:
            return False
        each_axis = zip(args["input"].shape[-self.rank :], shape[-self.rank :], self.windows(args))
        return any(
            (window * stride - padding) % dilation >= size
            for size, count, (_, stride, padding, dilation) in each_axis
            for window in range(min(count, math.ceil(padding / stride)) if dilation > size else 0)
        )


class AdaptivePool(Pool):
    def __init__(self, kind: str, rank: int) -> None:
        def output_size(value: Any) -> Any:
            several = isinstance(value, (tuple, list))
            return collapse(tuple(map(optional(integer), value)), rank) if several else integer(value)

        params = [Param("output_size", output_size)] + [RETURN_INDICES] * (kind == "max")
        super().__init__(f"adaptive_{kind}_pool", rank, params)

    def pooled(self, sizes: Shape, args: Arguments) -> Shape | None:
        wanted = per_axis(args["output_size"], self.rank)
        if len(wanted) != self.rank:
            return None
        return tuple(size if out is None else out for size, out in zip(sizes, wanted))


SPECS = [pool(kind, rank) for pool in (WindowPool, AdaptivePool) for kind in ("avg", "max") for rank in (1, 2, 3)]
