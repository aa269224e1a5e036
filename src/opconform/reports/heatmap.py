"""A finding's picture as three grids of shaded numbers: got, expected, and error over bound."""

from __future__ import annotations

import math
from typing import NamedTuple

from opconform.results.findings import Picture

#: An error of this many bounds, or more, has the deepest red.
DEEPEST_EXCESS = 1000


class Tile(NamedTuple):
    text: str
    #: The element's index and all its digits.
    title: str
    tone: str
    #: How strongly the tone shows, in percent.
    depth: int
    wrong: bool


def heat_maps(picture: Picture) -> dict[str, list[list[Tile]]]:
    """Got and expected share the scale of expected, so that a wild value does not wash out the rest."""
    excess = [[float(each) for each in row] for row in picture.excess]
    sizes = [abs(float(each)) for row in picture.expected for each in row]
    scale = max(filter(math.isfinite, sizes), default=0) or 1
    wrong = {(y, x) for y, row in enumerate(excess) for x, each in enumerate(row) if not each <= 1}

    def tile(stored: float | str, y: int, x: int, *, is_excess: bool) -> Tile:
        value = float(stored)
        tone, depth = _excess_shade(value) if is_excess else _value_shade(value / scale)
        text = f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.{2 if is_excess and value < 10 else 3}g}"
        return Tile(text, f"{_index(picture.corner, y, x)}: {stored}", tone, depth, (y, x) in wrong)

    grids = {"got": picture.got, "expected": picture.expected, "error over bound": picture.excess}
    return {
        name: [
            [tile(v, y, x, is_excess=grid is picture.excess) for x, v in enumerate(row)] for y, row in enumerate(grid)
        ]
        for name, grid in grids.items()
    }


def _index(corner: list[int], y: int, x: int) -> list[int]:
    """The plane spans the tensor's last two dimensions."""
    steps = [0] * len(corner) + [y, x]
    return [start + step for start, step in zip(corner, steps[2:])]


def _value_shade(share: float) -> tuple[str, int]:
    if not math.isfinite(share):
        return "special", 45
    return "negative" if share < 0 else "positive", round(6 + 34 * min(abs(share), 1))


def _excess_shade(excess: float) -> tuple[str, int]:
    if excess <= 1:
        return "pass", round(8 + 22 * max(excess, 0))
    return "fail", round(35 + 35 * math.log(excess, DEEPEST_EXCESS)) if excess < DEEPEST_EXCESS else 70
