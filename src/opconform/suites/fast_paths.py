"""Rows that reach a kernel's specialised code.

Such code is chosen by a configuration, a dtype, a layout and a channel count all at once, which pairs of choices seldom
meet. So these rows take few choices on each axis, and every combination of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opconform.cases.model import Case, Shape
from opconform.operators.covering import cover
from opconform.operators.space import Axes, Pick, Space
from opconform.suites.design import Designer

#: For each rank, sizes with a vector body and an odd tail, sizes of whole tiles, and sizes within one tile.
SIZES: dict[int, dict[str, tuple[Shape, ...]]] = {
    1: {"odd": ((67,), (101,)), "tiled": ((64,), (256,)), "small": ((10,), (13,))},
    2: {"odd": ((17, 17), (14, 21), (16, 19)), "tiled": ((16, 16),), "small": ((7, 7), (8, 8), (14, 14))},
    3: {"odd": ((3, 5, 17), (5, 7, 7)), "tiled": ((4, 8, 8), (2, 8, 16)), "small": ((3, 3, 3), (4, 4, 4))},
}
#: Several blocks long, with a tail. One axis is past 2048, or the plane is.
LONG_SIZES = {1: ((2053,), (2501,)), 2: ((2, 2053), (9, 277), (277, 9)), 3: ((3, 5, 167), (11, 13, 17))}
#: With a batch of 3, enough positions for a reduction to be split, and a remainder for any number of splits.
WIDE_SIZES = {1: (4493,), 2: (67, 67), 3: (13, 17, 19)}
ROW_WORK = 800_000


class FastPaths(Designer):
    def __init__(self, space: Space, seed: str = "fast paths") -> None:
        super().__init__(space, seed)
        dtypes = ["f32", "half", *space.byte_dtypes]
        self.paths = [(dtype, layouts) for dtype in dtypes for layouts in ("contiguous", "channels_last")]

    def specialised(self, strength: int, **overrides: Any) -> Iterator[Case]:
        space = self.space
        switches = {
            name: each[:2] for name, each in space.options.items() if len(each) == 2 or name == "output padding"
        }
        axes: Axes = {
            "preset": (*space.presets, *space.rarer_presets),
            "path": self.paths,
            "widths": space.layer_channels,
            "sizes": tuple(SIZES[space.rank]),
            "data": space.layer_data,
            **switches,
            **overrides,
        }
        for row in cover(axes, strength, self.rng):
            pick = {**self._ordinary(), **row, **row["widths"], **self._on_path(*row["path"])}
            yield self._within(ROW_WORK, ({**pick, **sizes, **row["preset"]} for sizes in self._sizes(row["sizes"])))

    def pictures(self) -> Iterator[Case]:
        """Colour images of an odd width, on every path of every configuration: first and last layers pack pixels."""
        return self.specialised(2, widths=self.space.layer_channels[:1], sizes=("odd",))

    def long(self) -> Iterator[Case]:
        """Every path of every configuration again, on enough positions for a kernel to loop over chunks."""
        return self.specialised(2, widths=self.space.layer_channels[:1], sizes=("long",))

    def wide(self, *, every_path: bool) -> Iterator[Case]:
        """Whole vectors of channels on large planes. Whole numbers show one term that a split sum lost."""
        space = self.space
        sizes = {name: 8 for name in space.extents if "channels" in name} | self._spatial(WIDE_SIZES[space.rank])
        data = "whole" if "whole" in space.data else "signed"
        for path in self.paths if every_path else [("half", "channels_last")]:
            pick = {**self._ordinary(), **space.presets[0], **sizes, **self._on_path(*path)}
            yield self._case({**pick, "batch": 3, "data": data, "frugal": True})

    def _on_path(self, dtype: str, layouts: str) -> Pick:
        return {"dtype": self.rng.choice(("f16", "f16", "bf16")) if dtype == "half" else dtype, "layouts": layouts}

    def _spatial(self, sizes: Shape) -> Pick:
        """`grid_sample` samples as many points as its input has."""
        names = {prefix + name: size for name, size in zip(self.space.spatial, sizes) for prefix in ("", "output ")}
        return {name: size for name, size in names.items() if name in self.space.extents}

    def _sizes(self, kind: str) -> Iterator[Pick]:
        """Ever cheaper ones. The width, along which kernels are vectorised, is the last to give way."""
        rank = self.space.rank
        *outer, width = self.rng.choice(LONG_SIZES[rank] if kind == "long" else SIZES[rank][kind])
        yield {**self._spatial((*outer, width)), "batch": 1 if kind == "long" else self.rng.choice((1, 2, 2))}
        for most in (16, 4, 2):
            yield {**self._spatial((*(min(size, most) for size in outer), width)), "batch": 1}
        yield {**self._spatial((*(2 for _ in outer), min(width, 9))), "batch": 1}
