"""What the family's spaces share: data for each tensor, and ways to draw indices, masks and broadcast shapes."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any

from opconform.cases.data import input_fill
from opconform.cases.model import Arguments, Call, Fill, Shape
from opconform.cases.names import GRADIENT, parameter_of
from opconform.cases.vocabulary import DTYPES, FLOATS
from opconform.declaration.operator import SUM_DATA
from opconform.declaration.registry import BUILT_IN
from opconform.operators.space import Axes, Pick, Space

COMMON = FLOATS[:3]
#: One of each size of element, and each kind: kernels that only move data are often written once for each size.
WIDTHS = (*COMMON, "i64", "i32", "u8", "bool")
#: Above this a size is being tried for its own sake.
SMALL = 7
REACHES = ("anywhere", "repeated", "ends", "same", "ascending", "descending")
#: What a tensor that broadcasts leaves out.
LACKS = ("nothing", "outer axes", "last axis", "some axes", "all axes")
#: Along an axis longer than this, rows avoid the choices under which most of its elements would not matter.
LONG = 250
BLINDING: Axes = {
    "reach": ("same",),
    "mask": ("empty mask",),
    "density": ("all", "none"),
    "diagonal": ("top corner", "bottom corner", "beyond", "far"),
    "count": (0,),
    "alpha": (0,),
    **dict.fromkeys(("src lacks", "values lack"), LACKS[2:]),
}
_LAYOUTS = ("offset", "transposed", "channels_last", "strided", "expanded")
#: Whichever of these options a space has, its tensors get the axes of an image.
_IMAGE: Pick = {"place": "channels", "rank": 4, "rest rank": 2, "tokens rank": 3}


class MovingSpace(Space):
    def __init__(self, op: str) -> None:
        super().__init__(BUILT_IN[op], 0)

    def adjusted(self, pick: Pick) -> Pick:
        """`pick`, with the choices changed that do not fit the others or that would hide a fault."""
        return pick

    def call(self, pick: Pick, repeat: int = 1) -> Call:
        pick = dict(pick)
        if "frugal" in pick and max(pick[name] for name in self.extents) > LONG:  # few rows reach such a size
            pick = self._revealing(pick)
        return super().call(self.adjusted(pick), repeat)

    def adds(self, pick: Pick) -> bool:
        """Whether the data is summed, so that it must keep clear of overflow."""
        return self.data is SUM_DATA

    def dtype_of(self, name: str, pick: Pick) -> str:
        variable = self.operator.variable_of(name)
        if variable == "I":
            return pick["index dtype"]
        return "bool" if variable in ("M", "bool") else pick["dtype"]

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        if name == GRADIENT:  # a masked-out NaN shows a backward pass that multiplies where it should select
            is_special = pick["data"] == "special" and pick["pass"] != "second derivative"
            return Fill("special") if is_special else self.companion_fill(pick["data"])
        if not self.operator.tensor_params[parameter_of(name)].differentiable:
            return self.selection(name, pick, args, random.Random(f"{pick['salt']} {name}"))
        dtype = self.dtype_of(name, pick)
        is_whole = not DTYPES[dtype].is_float and pick["data"] != "whole"  # sums of integers wrap round exactly
        return input_fill(pick["data"], dtype, copies=is_whole or not self.adds(pick))

    def selection(self, name: str, pick: Pick, args: Arguments, rng: random.Random) -> Fill | None:
        """The fill of a tensor of indices, or of a mask."""
        raise NotImplementedError

    def laid_out(self, shape: Shape, layout: str, pick: Pick, name: str) -> tuple[str, Shape | None]:
        """For a matrix, the layout that stands beside the contiguous one is the transposed."""
        if len(shape) == 2:
            layout = layout.replace("channels_last", "transposed")
        return super().laid_out(shape, layout, pick, name)

    def alone(self, name: str, layout: str) -> Pick:
        """A layout for one tensor, beside contiguous others."""
        layouts = {f"{each} layout": layout if each == name else "contiguous" for each in (*self.tensors, GRADIENT)}
        return {**layouts, "layouts": None}

    def vectorised(self, rng: random.Random, sizes: tuple[Pick, ...]) -> Iterator[Pick]:
        """Each tensor in each layout and common dtype, and in one for each other, at sizes that fill vectors."""
        for name in (*self.tensors, GRADIENT):
            rows = list(itertools.product(COMMON, _LAYOUTS))
            rows += [(dtype, rng.choice(_LAYOUTS)) for dtype in WIDTHS[3:] if name != GRADIENT]
            for dtype, layout in rows:
                pick = {**self.any_options(rng, 0.8), **rng.choice(sizes), **self.alone(name, layout), "dtype": dtype}
                yield self._revealing(pick) | (_IMAGE if layout == "channels_last" else {})

    def past_a_launch(self, rng: random.Random, sizes: Pick) -> Iterator[Pick]:
        """More than 2^16 elements, in the dtypes that the launch limits leave to chance."""
        for dtype in ("f16", "bf16", rng.choice(("i64", "i32")), rng.choice(("bool", "u8"))):
            yield {**sizes, "dtype": dtype, "frugal": True}

    def _revealing(self, pick: Pick) -> Pick:
        blind = [name for name, choices in BLINDING.items() if pick.get(name) in choices]
        return pick | {name: self.options[name][0] for name in blind}

    def any_options(self, rng: random.Random, usual: float) -> Pick:
        return {name: rng.choice(choices) for name, choices in self.options.items() if rng.random() > usual}


def indices(reach: str, size: int, count: int, rng: random.Random) -> Fill | None:
    """For `count` positions along a dimension of this size. None stands for anywhere along it."""
    last = max(size - 1, 0)
    if reach in ("ascending", "descending") or (reach == "anywhere" and count <= SMALL < size):
        # A few random draws would never meet the far end.
        places = sorted({last, *rng.sample(range(max(size, 1)), min(count, size, 12))})[-max(count, 1) :]
        places = places if reach != "anywhere" else rng.sample(places, len(places))
        return Fill("values", tuple(places[:: -1 if reach == "descending" else 1]))
    fills: dict[str, Any] = {
        "repeated": Fill("ints", (max(last - 1, 0), last)),
        "ends": Fill("values", (last, 0, 0, last, 0)),
        "same": Fill("values", (last // 2,)),
        "negative": Fill("ints", (-size, last)),
        "negative ends": Fill("values", (-1, -size, last, -1, 0) if size else (0,)),
    }
    return fills.get(reach)


def split(size: int, parts: int, rng: random.Random) -> Shape:
    """So many dimensions, of which one has this size: most often the last."""
    sizes = [rng.choice((2, 3, 1, 2) if size <= 64 else (1, 2, 1) if size <= 512 else (1,)) for _ in range(parts)]
    if sizes:
        sizes[-1 if rng.random() < 0.7 else rng.randrange(parts)] = size
    return tuple(sizes)


#: Where the dimension that an operator works along lies: how many others come before it, and how many after.
PLACES = {
    "first": (0, 1),
    "last": (1, 0),
    "middle": (1, 1),
    "alone": (0, 0),
    "channels": (1, 2),
    "deep": (3, 1),
}


def around(pick: Pick, rng: random.Random) -> tuple[Shape, Shape, int]:
    """The dimensions before and after that one, of which one has the size `width`; and its `dim`."""
    before, after = PLACES[pick["place"]]
    if not before + after and not 0 < pick["width"] <= SMALL:
        after = 1
    others = split(pick["width"], before + after, rng)
    if pick.get("frugal"):
        others = tuple(size if size == pick["width"] else min(size, 2) for size in others)
    return others[:before], others[before:], before if pick["counted"] == "forwards" else -after - 1
