"""`unfold`, which lays an image's patches out as columns, and `fold`, which adds such columns up into an image."""

from __future__ import annotations

import math
from typing import Any

from opconform.cases.canonical import is_int
from opconform.cases.model import Arguments, Shape
from opconform.declaration import (
    FLOATS,
    Computed,
    Dtypes,
    Independent,
    Operator,
    Output,
    Param,
    Reduced,
    Sizes,
    Tensor,
    Windowed,
)
from opconform.declaration.axes import window_count
from opconform.declaration.binding import Binding, Slot, reshaped
from opconform.declaration.operator import COPY_DATA
from opconform.declaration.readers import collapse, integers, per_axis


class Pair(Sizes):
    """A height and a width. One number stands for both."""

    def __init__(self, axes: str) -> None:
        super().__init__(axes)
        self.read = lambda value: (value, value) if is_int(value) else integers(value)


def _one_or_two(value: Any) -> Any:
    """Unlike convolutions, these take no tuple of one for both axes."""
    return value if is_int(value) else collapse(integers(value), 2)


def window_counts(args: Arguments, image: Shape) -> Shape | None:
    """Down and across an image of this size. None where torch refuses the arguments."""
    kernel, stride, padding, dilation = (
        per_axis(args[name], 2) for name in ("kernel_size", "stride", "padding", "dilation")
    )
    if any(len(each) != 2 for each in (image, kernel, stride, padding, dilation)):
        return None
    if min(*image, *kernel, *stride, *dilation) < 1 or min(padding) < 0:
        return None
    counts = tuple(map(window_count, image, kernel, stride, padding, dilation))
    return counts if min(counts) > 0 else None


def _windows(args: Arguments, axes: dict[str, Shape]) -> int | None:
    counts = window_counts(args, axes["space"])
    return math.prod(counts) if counts and len(axes["batch"]) < 2 and axes["channels"] != (0,) else None


class Fold(Operator):
    """The number of its input's columns follows from the other arguments, and changes with them."""

    def result_shapes(self, args: Arguments) -> dict[str, Shape] | None:
        binding = self.binder.bind(args)
        if binding is None or _windows(args, binding.axes()) != binding.sizes["windows", 0]:
            return None
        return super().result_shapes(args)

    def extent_names(self, args: Arguments, binding: Binding) -> dict[Slot, str]:
        return {slot: name for slot, name in super().extent_names(args, binding).items() if slot[0] != "windows"}

    def with_fitting_out(self, args: Arguments) -> Arguments:
        columns, counts = args["input"], window_counts(args, args["output_size"])
        return {**args, "input": reshaped(columns, (*columns.shape[:-1], math.prod(counts)))} if counts else args

    def terms(self, args: Arguments) -> int:
        """Each input goes into one output, however many windows there are."""
        return 1


_IMAGE, _COLUMNS = "*batch channels *space", "*batch (channels kernel_height kernel_width) windows"
_WINDOW = {
    "kernel_size": Pair("kernel_height kernel_width"),
    "dilation": Param(_one_or_two, 1),
    "padding": Param(_one_or_two, 0, least=0),
    "stride": Param(_one_or_two, 1),
}
_AXES = {
    "batch": Independent(ranks=(1, 0)),
    "channels": Independent(),
    "kernel_height": Windowed(),
    "kernel_width": Windowed(),
    "space": Windowed(ranks=(2,)),
}
_DTYPES = {"T": Dtypes(FLOATS, optional=("bool",))}

UNFOLD = Operator(
    "unfold",
    params={"input": Tensor(_IMAGE), **_WINDOW},
    results={"output": Output(_COLUMNS)},
    axes={**_AXES, "windows": Computed(_windows)},
    dtypes=_DTYPES,
    data=COPY_DATA,
)
FOLD = Fold(
    "fold",
    params={"input": Tensor(_COLUMNS), "output_size": Pair("*space"), **_WINDOW},
    results={"output": Output(_IMAGE)},
    axes={**_AXES, "windows": Reduced()},
    dtypes=_DTYPES,
)
