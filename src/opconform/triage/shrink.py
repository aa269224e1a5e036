"""Shrinks a failing case, one feature at a time, while it fails in the same way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from opconform.cases.canonical import is_int, is_number
from opconform.cases.model import Call, Case, Fill
from opconform.cases.names import member_name
from opconform.cases.vocabulary import HALVES, INTEGERS, LAYOUTS, NPU_FORMATS
from opconform.declaration.cost import case_cost
from opconform.declaration.features import (
    BACKWARD,
    DATA,
    DTYPE,
    LAYOUT,
    SECOND,
    WRT,
    changed,
    default_of,
    extents,
    features,
    lower_ranks,
    modes,
    optional_tensors,
    options,
    other_dtypes,
)
from opconform.declaration.params import REQUIRED
from opconform.declaration.registry import get_operator
from opconform.errors import CaseError
from opconform.results.model import Result
from opconform.triage.probe import Probe
from opconform.triage.ways import Way

DTYPE_ORDER = ("f32", *HALVES, *INTEGERS, "f64")
LAYOUT_ORDER = (*LAYOUTS, *NPU_FORMATS, "strides")
#: Sizes to try before bisecting. A fault need not grow with size, so the ones around each block width come too.
LADDER = (1, 2, 3, 4, 5, 6, 7, *(2**power + step for power in range(3, 32) for step in (0, 1)))
SIMPLE_FILLS = (None, Fill("ints", (-3, 3)), Fill("uniform", (0, 1)))
MAX_ROUNDS, MAX_STEPS = 6, 32


def elements(call: Call) -> int:
    return sum(tensor.numel for tensor in call.tensors.values()) + math.prod(call.output_shape or (0,))


def simplicity(case: Case) -> tuple[int, int, int]:
    """The one definition of "simpler": fewer calls, then fewer elements, then a shorter line."""
    return len(case.calls), sum(map(elements, case.calls)), len(case.id)


def vary(case: Case, changes: dict[str, Any], only: int | None = None) -> Case | None:
    """The case with other values for some features, in one call or in all. None if that is no case."""
    try:
        calls = [changed(call, changes) if only in (None, at) else call for at, call in enumerate(case.calls)]
    except (CaseError, ArithmeticError, ValueError):
        return None
    return Case(tuple(calls))


class Shrinker:
    """`case` is always the simplest so far, also after `OutOfTime`. It takes no features that `avoided` accept."""

    def __init__(
        self, probe: Probe, case: Case, way: Way, avoided: Sequence[Callable[[dict[str, Any]], bool]] = ()
    ) -> None:
        self.probe, self.case, self.way, self._avoided = probe, case, way, avoided
        self._work = 2 * case_cost(case).work
        self._only: int | None = None
        #: How `case` fails, once it is not the first.
        self.result: Result | None = None

    @property
    def call(self) -> Call:
        return self.case.calls[-1 if self._only is None else self._only]

    def _take(self, changes: dict[str, Any]) -> bool:
        return self._take_case(vary(self.case, changes, self._only))

    def _take_case(self, candidate: Case | None) -> bool:
        if candidate is None or candidate == self.case or case_cost(candidate).work > self._work:
            return False
        if any(accepts(features(candidate.last)) for accepts in self._avoided):
            return False
        if not self.way.is_kept(result := self.probe.run(candidate)):
            return False
        self.case, self.result = candidate, result
        return True

    def _take_one(self, name: str, value: Any) -> bool:
        return self._take({name: value})

    def _first(self, name: str, values: Any) -> bool:
        return any(self._take_one(name, value) for value in values)

    def run(self) -> None:
        """Options go before sizes, since a small tensor can hide a fault from all but one layout or fill."""
        calls = len(self.case.calls)
        for _ in range(MAX_ROUNDS):
            before = self.case
            for only in (None, *range(calls if 1 < calls <= 3 else 0)):
                self._only = only
                self._reset_options()
                self._reduce_sizes()
                self._reduce_ranks()
                self._reduce_options()
            self._only = None
            if self.case == before and not self._trade_sizes():
                return

    def _reset_options(self) -> None:
        self._take({BACKWARD: False})
        self._take({SECOND: False})
        self._drop_members()
        plain = {
            name + part: value
            for name in self.call.all_tensors
            for part, value in ((LAYOUT, "contiguous"), (DATA, None))
        }
        defaults = {name: default_of(self.call, name) for name in (*options(self.call), *optional_tensors(self.call))}
        resets = {**plain, **{name: value for name, value in defaults.items() if value is not REQUIRED}, DTYPE: "f32"}
        if not self._take(resets):  # all at once often works, and spares a hang many timeouts
            for name, value in resets.items():
                self._take({name: value})
        for name, tensor in self.call.all_tensors.items():
            if tensor.layout in ("expanded", "broadcast"):  # it may be their equal values that matter
                self._take({name + LAYOUT: "contiguous", name + DATA: Fill("values", (1,))})
        self._take({WRT: None})
        orders: dict[str, Sequence[Any]] = {DTYPE: DTYPE_ORDER, **other_dtypes(self.call), **modes(self.call)}
        for name in self.call.all_tensors:
            orders |= {name + LAYOUT: LAYOUT_ORDER[:-1], name + DATA: SIMPLE_FILLS}
        for name, order in orders.items():
            if name in (now := features(self.call)):
                self._first(name, order[: order.index(now[name])] if now[name] in order else order)

    def _drop_members(self) -> None:
        """Of each tuple of tensors, from the last."""
        for name, value in self.call.args.items():
            for position in reversed(range(len(value) if member_name(name, 0) in self.call.tensors else 0)):
                members = self.call.args[name]
                self._take({name: members[:position] + members[position + 1 :]})

    def _reduce_sizes(self) -> None:
        for cap in (1, 2, 3, 4):
            if self._take({name: min(size, cap) for name, size in extents(self.call).items()}):
                break
        for name in sorted(extents(self.call), key=lambda name: -extents(self.call)[name]):
            if (size := extents(self.call).get(name)) == 0:
                self._take({name: 1})
            elif size is not None:
                self._lower(size, partial(self._take_one, name))
        self._lower_together()

    def _reduce_ranks(self) -> None:
        while len(self.case.calls) == 1 and any(self._take_case(Case((call,))) for call in lower_ranks(self.call)):
            pass

    @staticmethod
    def _lower(current: int, take: Callable[[int], bool], floor: int = 1) -> None:
        """The first rung that still fails, then bisection down to the rung below it."""
        passing = floor - 1
        for rung in [rung for rung in (*range(floor, 1), *LADDER) if rung < current]:
            if take(rung):
                current = rung
                break
            passing = rung
        while current - passing > 1:
            middle = (current + passing) // 2
            passing, current = (passing, middle) if take(middle) else (middle, current)

    def _lower_together(self) -> None:
        """For sizes that must stay equal, or in proportion, such as a window and its input."""
        numbers = {**extents(self.call), **options(self.call)}
        large = [name for name, value in numbers.items() if _largest(value) > 2]
        for pair in itertools.combinations(large, 2):
            for step in _STEPS:
                for _ in range(MAX_STEPS):
                    if not self._take({name: _each(features(self.call).get(name), step) for name in pair}):
                        break

    def _reduce_options(self) -> None:
        for name in filter(self.call.args.__contains__, options(self.call)):
            value = self.call.args[name]
            if isinstance(value, tuple) and len(value) > 2:
                self._take({name: value[:-2]})
            if isinstance(value := self.call.args[name], tuple):
                self._first(name, sorted({item for item in value if is_number(item)}))
            if isinstance(value := self.call.args[name], tuple):
                for position in range(len(value)):
                    self._reduce_number(name, position)
            else:
                self._reduce_number(name, None)

    def _reduce_number(self, name: str, position: int | None) -> None:
        whole = self.call.args[name]
        if position is not None and not isinstance(whole, tuple):
            return
        value = whole if position is None else whole[position]

        def take(number: float) -> bool:
            return self._take(
                {name: number if position is None else (*whole[:position], number, *whole[position + 1 :])}
            )

        if is_int(value) and value > 0:
            self._lower(value, take, floor=get_operator(self.call.op).params[name].least)
        elif is_int(value) and value < 0:
            self._lower(-value, lambda size: take(-size), floor=0)
        elif type(value) is float and value != default_of(self.call, name):
            simpler = get_operator(self.call.op).params[name].choices or (1, 2, 0.5, 1.5)
            any(map(take, itertools.takewhile(lambda simple: simple != value, simpler)))

    def _trade_sizes(self) -> bool:
        """Move a size onto a later axis, so that a limit on a product, or on any axis, always ends on the same one."""
        before = self.case
        for changes in self._trades():
            self._take(changes)
            if self.case != before:
                return True
        return False

    def _trades(self) -> Iterator[dict[str, int]]:
        sizes = extents(self.call)
        for (first, size), (last, other) in itertools.combinations(sizes.items(), 2):
            if size > 1 and other > 0:
                yield {first: 1, last: size * other}


def _largest(value: Any) -> int:
    items = value if isinstance(value, tuple) else (value,)
    return max((item for item in items if is_int(item)), default=0)


def _less(amount: int, number: int) -> int:
    return number - amount if number > amount else number


_STEPS: list[Callable[[int], int]] = [lambda n: (n + 1) // 2, *(partial(_less, by) for by in (4096, 512, 64, 8, 1))]


def _each(value: Any, step: Callable[[int], int]) -> Any:
    if isinstance(value, tuple):
        return tuple(_each(item, step) for item in value)
    return step(value) if is_int(value) and value > 1 else value
