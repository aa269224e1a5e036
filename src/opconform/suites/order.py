"""Orders an operator's cases so that every beginning covers as many traits, and pairs of traits, as it can."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence

from opconform.cases.model import Case
from opconform.suites.traits import Trait, traits

#: A trait that no case has had yet is worth so many new pairs.
TRAIT_WORTH = 200
#: A second meeting is worth this share of the first, since something else in the first case may have hidden a fault.
SECOND_WORTH = 0.3
#: A case's gain is divided by this power of its work. A small case takes longer than its work suggests.
WORK_POWER = 0.2
#: A backward case checks the forward pass too. This also makes up for the work that it adds.
BACKWARD_WORTH = 1.9
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class _Unmet:
    """The bits that no chosen case has, and those that fewer than two have."""

    def __init__(self, everything: int) -> None:
        self._never = self._not_twice = everything

    def gain(self, bits: int) -> float:
        if not (open_bits := bits & self._not_twice):
            return 0
        return (open_bits & self._never).bit_count() + SECOND_WORTH * open_bits.bit_count()

    def meet(self, bits: int) -> None:
        self._not_twice &= self._never | ~bits
        self._never &= ~bits


def best_first(cases: Sequence[Case], works: Sequence[int], fixed: int) -> list[int]:
    """The positions of the cases in their new order. The first `fixed` stay, and `works` are their costs."""
    numbers: dict[Trait, int] = {}
    rows = [[numbers.setdefault(trait, len(numbers)) for trait in traits(case)] for case in cases]
    singles = [sum(1 << number for number in set(row)) for row in rows]
    pairs = [
        _pairs(row, bits, len(numbers)) if _has_values(case) else 0 for case, row, bits in zip(cases, rows, singles)
    ]
    worths = [(BACKWARD_WORTH if case.last.grad else 1) / work**WORK_POWER for case, work in zip(cases, works)]
    unmet_singles, unmet_pairs = _Unmet((1 << len(numbers)) - 1), _Unmet((1 << len(numbers) ** 2) - 1)
    order: list[int] = []

    def rank(at: int) -> tuple[float, float, int]:
        """Cases that add nothing more are spread evenly over the groups that made them."""
        gain = TRAIT_WORTH * unmet_singles.gain(singles[at]) + unmet_pairs.gain(pairs[at])
        return -gain * worths[at], at * _GOLDEN_RATIO % 1, at

    def choose(at: int) -> None:
        order.append(at)
        unmet_singles.meet(singles[at])
        unmet_pairs.meet(pairs[at])

    for at in range(fixed):
        choose(at)
    waiting = sorted(map(rank, range(fixed, len(cases))))
    while waiting and waiting[0][0]:  # gains only fall, so the best case needs no others to be ranked again
        if (current := rank(waiting[0][-1])) == waiting[0]:
            choose(heapq.heappop(waiting)[-1])
        else:
            heapq.heapreplace(waiting, current)
    return order + [at for *_, at in sorted(waiting)]


def _has_values(case: Case) -> bool:
    """Otherwise it shows nothing of how its traits work together."""
    return not case.last.rejects and 0 not in (case.last.output_shape or ())


def _pairs(row: list[int], bits: int, width: int) -> int:
    """A square table with a bit for each pair of traits."""
    table = 0
    for number in row:
        table |= bits << (width * number)
    return table
