"""Rows for the rarer forms of a call. An operator gets those that its declaration gives it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from opconform.cases.model import Case
from opconform.cases.names import GRADIENT
from opconform.cases.vocabulary import HALVES
from opconform.declaration.dtypes import SameAs
from opconform.operators.covering import cover
from opconform.operators.space import Axes, Pick, Space
from opconform.suites.design import Designer

MAIN_LAYOUTS = ("contiguous", "channels_last")
#: Dense layouts that a fast path takes for one of the main two, though they start elsewhere or run in another order.
DENSE_LAYOUTS = ("channels_last.offset", "reordered", "transposed.offset", "reordered.offset")
OUT_LAYOUTS = (
    "contiguous",
    "strided",
    "channels_last",
    "transposed",
    "offset",
    "cropped",
    "channel_slice",
    "reordered",
)
#: Whole vectors of any width, and whole vectors with a tail.
VECTOR_SIZES = (64, 19)


class Forms(Designer):
    def __init__(self, space: Space, seed: str = "forms") -> None:
        super().__init__(space, seed)

    def standard(self) -> Iterator[Case]:
        yield from self.dense_layouts()
        yield from self.mixed_dtypes()
        yield from self.optional_dtypes()
        yield from self.out()
        yield from self.second_derivatives()

    def _distinct(self) -> Pick:
        """Every option matters, and no two sizes are equal."""
        sizes = dict(zip(self.space.extents, itertools.cycle(self.rng.sample((3, 4, 5, 7), 4))), batch=2)
        return {**self._ordinary(), **self.space.sensitive, **sizes}

    def _in_vectors(self, size: int, preset: Pick) -> Pick:
        """An everyday configuration, with this size on the axis that channels-last kernels are vectorised along."""
        name = "channels" if "channels" in self.space.extents else list(self.space.extents)[-1]
        return {**self._distinct(), name: size, **preset}

    def dense_layouts(self) -> Iterator[Case]:
        """Each on each tensor, beside others on the rest; and on all tensors at once, where fast paths are."""
        space = self.space
        layouts = (*DENSE_LAYOUTS, "contiguous")
        axes: Axes = {f"{name} layout": layouts for name in (*space.tensors, GRADIENT)}
        for pick in cover({**axes, "dtype": ("f32", "f16")}, 1, self.rng):
            yield self._case({**self._distinct(), **pick, "layouts": None})
        presets = space.presets[: 1 if space.is_alias else 4 if space.rank == 2 else 2]
        for preset, (dtype, size) in zip([*presets, presets[0]], itertools.cycle((("f32", 64), ("f16", 32)))):
            yield self._case({**self._in_vectors(size, preset), "dtype": dtype, "layouts": DENSE_LAYOUTS[0]})

    def mixed_dtypes(self) -> Iterator[Case]:
        """A half input beside wider tensors, as under autocast."""
        space = self.space
        if any(isinstance(each, SameAs) and each.or_for_halves for each in space.operator.dtypes.values()):
            axes: Axes = {"dtype": HALVES, "layouts": (*MAIN_LAYOUTS, "strided"), "size": (4, *VECTOR_SIZES)}
            for pick in cover({**axes, "pass": self.passes, "data": ("signed", "offset")}, 2, self.rng):
                yield self._case({**self._in_vectors(pick["size"], {}), **pick, "mixed dtypes": True})

    def optional_dtypes(self) -> Iterator[Case]:
        space = self.space
        if space.optional_dtypes:
            axes: Axes = {"dtype": space.optional_dtypes, "layouts": (*MAIN_LAYOUTS, "strided")}
            for pick in cover(axes, 2, self.rng):
                preset, data = self.rng.choice(space.presets), self.rng.choice(space.data)
                yield self._case({**self._in_vectors(self.rng.choice(VECTOR_SIZES), preset), **pick, "data": data})

    def out(self) -> Iterator[Case]:
        space = self.space
        if space.operator.has_out:
            axes: Axes = {"out layout": OUT_LAYOUTS, "layouts": MAIN_LAYOUTS, "dtype": ("f32", "f16")}
            for pick in cover(axes, 2 if space.spatial else 1, self.rng):
                yield self._case({**self._in_vectors(self.rng.choice((3, 19)), self.rng.choice(space.presets)), **pick})

    def second_derivatives(self) -> Iterator[Case]:
        """Each layout in float32, and each option's every choice once."""
        space, second = self.space, {"pass": "second derivative"}
        if not space.operator.has_second_derivative:
            return
        paths = [("f32", "contiguous"), ("f32", "channels_last"), ("f16", "any")]
        rows = [{**self._distinct(), "dtype": dtype, "layouts": layouts} for dtype, layouts in paths]
        if not space.is_alias:
            varied: Axes = {**space.options, "layouts": (*MAIN_LAYOUTS, "mixed"), "dtype": ("f32", "f32", "f64")}
            rows += [{**self._distinct(), **pick} for pick in cover(varied, 1, self.rng)]
        yield from (case for row in rows if (case := self._case(row | second)).last.is_second_order)
