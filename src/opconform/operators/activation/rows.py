"""The activations' parameter spaces. Their data covers each function's domain, which values from -1 to 1 do not."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator
from functools import cache

from opconform.cases.data import input_fill
from opconform.cases.model import Arguments, Fill, Shape
from opconform.cases.vocabulary import DTYPES, HALVES
from opconform.declaration.operator import Operator
from opconform.operators.activation.spec import LOG_SOFTMAX, POINTWISE, SOFTMAX
from opconform.operators.declared_space import DeclaredSpace
from opconform.operators.space import Pick

COMMON_DTYPES = ("f32", "f16", "bf16")
#: Layouts that each have a path of their own: dense in another order, with gaps, and unaligned.
PATHS = ("channels_last", "transposed", "strided", "offset", "cropped")
#: Seven values, so that the masks fall on each lane of any vector.
_MASKED = Fill("values", (-math.inf, 0.5, -math.inf, -math.inf, -1.25, 2, 0.75))


@cache
def _pointwise_fills(dtype: str) -> dict[str, Fill | None]:
    top = min(DTYPES[dtype].highest, 1e300)
    return {
        "signed": Fill("uniform", (-6, 6)),
        "whole": Fill("ints", (-4, 4)),
        "unit": None,
        "saturating": Fill("uniform", (-120, 120)),
        "vast": Fill("uniform", (-top, top)),
    }


@cache
def _softmax_fills(dtype: str) -> dict[str, Fill | None]:
    return {
        "signed": Fill("uniform", (-3, 3)),
        "below zero": Fill("normal", {"f16": (-200, 2), "bf16": (-120, 2)}.get(dtype, (-1000, 2))),
        "peaked": Fill("normal", (0, 6)),
        "masked": _MASKED,
    }


class PointwiseSpace(DeclaredSpace):
    def __init__(self, operator: Operator) -> None:
        super().__init__(operator)
        self.data = ("signed", "whole", "saturating", "unit", "large", "small", "special", "vast")
        self.extents["elements"] = (19, 1, 2, 7, 64)
        self.sensitive = {"elements rank": 4}
        #: The choices that select another kernel.
        self.variants: list[Pick] = [{}]
        for name, choice in (("inplace", True), ("approximate", "tanh"), ("beta", 2)):
            self.variants += [{f"{name} value": choice}] if name in operator.params else []

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        args = super().arguments(pick, rng)
        if args.get("negative_slope", 0) < 0 and self.operator.destination(args) and pick["pass"] != "forward":
            args["negative_slope"] *= -1  # autograd refuses it, since the result no longer shows the input's sign
        return args | ({"input": pick["shape"]} if "shape" in pick else {})

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        data, dtype = pick["data"], pick["dtype"]
        if name != "input":
            return None
        if not DTYPES[dtype].is_float:
            return Fill("ints", (0 if dtype == "u8" else -4, 4)) if data == "whole" else None
        return _pointwise_fills(dtype).get(data, input_fill(data, dtype, copies=False))

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        """Each kernel in each common dtype: on each path with more than a tile, and over the domain with a tail."""
        for variant, dtype in itertools.product(self.variants, COMMON_DTYPES):
            kernel = {**variant, "dtype": dtype}
            for layout in PATHS:
                gradient = rng.choice((layout, layout, "contiguous"))
                layouts = {"input layout": layout, "gradient layout": gradient, "layouts": None}
                yield {**kernel, **layouts, "shape": rng.choice(((2, 19, 5, 23), (1, 8, 17, 33), (3, 16, 4, 24)))}
            for data, direction in itertools.product(self.data, ("backward", "forward")):
                yield {**kernel, "data": data, "pass": direction, "shape": (rng.choice((331, 523, 1100)),)}
            yield {**kernel, "shape": (33, 1024)}
        for dtype, variant in itertools.product(HALVES, self.variants):  # more elements than 16 bits count
            yield {**variant, "dtype": dtype, "pass": "forward", "shape": (2**16 + 1029,)}
        for variant, dtype, layout in zip(itertools.cycle(self.variants), COMMON_DTYPES, PATHS):
            yield {**variant, "dtype": dtype, "layouts": layout, "shape": (1, 33, 31, 67)}


class SoftmaxSpace(DeclaredSpace):
    def __init__(self, operator: Operator) -> None:
        super().__init__(operator)
        self.data = ("signed", "positive", "offset", "below zero", "masked", "peaked", "whole", "large", "special")
        self.options["dtype value"] = (None, "f32")  # models only widen, so `aimed` takes the other casts
        self.sensitive = {"outer rank": 2, "inner rank": 1}

    def arguments(self, pick: Pick, rng: random.Random) -> Arguments:
        args = super().arguments(pick, rng)
        return args | ({"input": pick["shape"], "dim": pick["dim"]} if "shape" in pick else {})

    def _ranks(self, pick: Pick, args: Arguments) -> dict[str, int]:
        """NPU formats and most kernels stop at five dimensions."""
        ranks = super()._ranks(pick, args)
        return {**ranks, "outer": min(ranks["outer"], 4 - ranks["inner"])}

    def fill(self, name: str, pick: Pick, args: Arguments) -> Fill | None:
        data, dtype = pick["data"], pick["dtype"]
        if name != "input":  # where the gradients share a sign, their sum matters in a long row too
            return Fill("uniform", (0, 1)) if data in ("positive", "below zero", "peaked") else None
        if data == "large" and args["dtype"] is not None:
            dtype = "f16"  # it must survive the cast
        return _softmax_fills(dtype).get(data, input_fill(data, dtype, copies=False))

    def aimed(self, rng: random.Random) -> Iterator[Pick]:
        """The last dimension and the others have kernels apart, and each changes its method with the row's length."""
        data = itertools.cycle(("below zero", "signed", "masked", "peaked", "positive"))
        shape: Shape
        for dtype in COMMON_DTYPES:
            for classes in (3, 17, 33, 65, 100, 129, 257, 520, 1025, 2048, 2049, 4097, 8200):
                yield {"dtype": dtype, "data": next(data), "shape": (3, classes), "dim": -1}
            for shape in ((2, 5, 67), (2, 33, 17), (1, 130, 9), (2, 1025, 3), (1, 3, 1030), (1, 64, 64), (1, 4100, 2)):
                yield {"dtype": dtype, "data": next(data), "shape": shape, "dim": 1}
            for kind, (shape, dim) in itertools.product(
                self.data[2:], (((3, 77), 1), ((2, 2053), -1), ((2, 19, 9), 1))
            ):
                yield {"dtype": dtype, "data": kind, "pass": "forward", "shape": shape, "dim": dim}
            for layout, dim in itertools.product(PATHS, range(4)):
                gradient = rng.choice((layout, layout, "contiguous"))
                layouts = {"input layout": layout, "gradient layout": gradient, "layouts": None}
                yield {"dtype": dtype, **layouts, "shape": (3, 17, 5, 18), "dim": dim - rng.choice((0, 4))}
            for result, (shape, dim) in itertools.product(
                COMMON_DTYPES, (((3, 40), 1), ((2, 1100), -1), ((2, 19, 5), 1))
            ):
                if result != dtype:
                    yield {"dtype": dtype, "dtype value": result, "shape": shape, "dim": dim}


SPACES = [*map(PointwiseSpace, POINTWISE), SoftmaxSpace(SOFTMAX), SoftmaxSpace(LOG_SOFTMAX)]
