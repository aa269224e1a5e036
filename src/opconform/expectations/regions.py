"""Finds the few conditions that tell some failing cases from the passing ones.

A condition must earn its place: stating it has to cost fewer bits than it saves in saying which of the remaining cases
fail. That keeps out the conditions that fit by chance, and would not hold on another seed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opconform.declaration.features import BACKWARD, DTYPE
from opconform.expectations.conditions import Condition
from opconform.expectations.table import Column, union

#: The bits that it costs to state a condition, one on a dtype or a switch, and each further value of a list.
CONDITION_BITS, SWITCH_BITS, VALUE_BITS = 8, 3, 4
MOST_CONDITIONS, MOST_VALUES, MOST_PARTS = 5, 6, 3
#: A split must save this share of the bits. One fault with an awkward trigger should stay one entry.
SPLIT_SAVING = 0.35
#: A merged region may hold this many more passing cases than its parts did, for each failure.
MERGE_SLACK = 0.25
#: So few sure failures cannot pay for conditions, and get them for nothing.
FEW = 3
#: An edge of a region needs one sure failure on it, or this many that may be luck.
SUPPORT = 3


@dataclass(frozen=True)
class Evidence:
    """Sets of a table's cases."""

    columns: Sequence[Column]
    #: By operator.
    ops: dict[str, int]
    #: Those that passed, and not narrowly.
    passed: int
    #: Failures that would happen on any data.
    sure: int
    #: Failures that did not happen every time, and so say nothing of their cases.
    flaky: int
    #: The failures by their size. A region is easier to read, and tighter, if it holds one size.
    sizes: Sequence[int]
    #: The failures by the result that is wrong.
    tensors: Sequence[int]


@dataclass
class Region:
    failures: int
    ops: list[str]
    conditions: dict[str, Condition] = field(default_factory=dict)
    #: All the cases that it holds.
    cases: int = 0
    bits: float = 0.0


class _Step(NamedTuple):
    name: str
    condition: Condition
    cases: int
    bits: float


def _choose_bits(total: int, chosen: int) -> float:
    return (math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)) / math.log(2)


class Finder:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        #: What an entry costs. Among more cases, more patterns arise by chance.
        self._entry_bits = 2 * math.log2(1 + union(evidence.ops.values()).bit_count())

    def regions(self, groups: Sequence[int]) -> list[Region]:
        """Regions that hold all the failures. Each group is first taken by itself."""
        regions = [part for failures in groups for part in self._parts(self.region(failures))]
        tried: set[int] = set()
        while merged := next(self._mergers(regions, tried), None):
            regions = [each for each in regions if not each.failures & merged.failures] + [merged]
        return regions

    def _mergers(self, regions: list[Region], tried: set[int]) -> Iterator[Region]:
        for first, second in itertools.combinations(regions, 2):
            both = first.failures | second.failures
            if set(first.ops).isdisjoint(second.ops) and both not in tried and self._fail_alike(first, second):
                tried.add(both)
                merged = self.region(both)
                room = self._passes(first) + self._passes(second) + MERGE_SLACK * both.bit_count()
                if merged.bits <= 1.05 * (first.bits + second.bits) and self._passes(merged) <= room:
                    yield merged

    def _passes(self, region: Region) -> int:
        return (region.cases & self._evidence.passed).bit_count()

    def _fail_alike(self, first: Region, second: Region) -> bool:
        """Most of their failures are of one size and in one result. Otherwise each would make room for the other."""

        def commonest(region: Region, sets: Sequence[int]) -> int:
            return max(sets, key=lambda each: (each & region.failures).bit_count(), default=0)

        return all(
            commonest(first, sets) == commonest(second, sets) for sets in (self._evidence.sizes, self._evidence.tensors)
        )

    def _parts(self, whole: Region) -> list[Region]:
        parts = [whole]
        while len(parts) < MOST_PARTS:
            options = [(part, halves) for part in parts if (halves := self._best_split(part))]
            if not options:
                break
            part, halves = max(options, key=lambda each: each[0].bits - sum(half.bits for half in each[1]))
            parts = [each for each in parts if each is not part] + halves
        return parts

    def _best_split(self, whole: Region) -> list[Region] | None:
        failures, evidence = whole.failures, self._evidence
        if failures & evidence.flaky == failures or whole.bits < 2 * self._entry_bits:
            return None
        against = whole.cases & evidence.passed
        cuts = {*evidence.ops.values(), *self._purer_sets(failures, against)}
        for size in evidence.sizes:
            cuts.update(self._purer_sets(failures & size, against | failures & ~size))
        halves = {failures & cut for cut in cuts} - {0, failures}
        splits = [[self.region(half), self.region(failures & ~half)] for half in sorted(halves)]
        best = min(splits, key=lambda pair: pair[0].bits + pair[1].bits, default=None)
        return best if best and best[0].bits + best[1].bits < (1 - SPLIT_SAVING) * whole.bits else None

    def _purer_sets(self, wanted: int, against: int) -> Iterator[int]:
        """Ever narrower sets, each with a larger share of `wanted` than the last."""
        for _ in range(MOST_CONDITIONS):
            if not wanted or not against:
                return
            before = math.log(wanted.bit_count() / (wanted | against).bit_count())

            def gain(test: int, wanted: int = wanted, against: int = against, before: float = before) -> float:
                kept = (wanted & test).bit_count()
                return kept and kept * (math.log(kept / (kept + (against & test).bit_count())) - before)

            test = max((test for column in self._evidence.columns for test in column.tests()), key=gain)
            wanted, against = wanted & test, against & test
            yield wanted

    def region(self, failures: int) -> Region:
        """One region around all of these failures."""
        evidence, count = self._evidence, failures.bit_count()
        ops = [op for op, cases in evidence.ops.items() if cases & failures]
        region = Region(failures, ops, cases=union(evidence.ops[op] for op in ops), bits=self._entry_bits)
        is_sure = failures & evidence.sure == failures
        price = 0.0 if is_sure and count <= FEW else 1.0 if is_sure else 1.5
        mostly_flaky = 2 * (failures & evidence.flaky).bit_count() >= count
        steps = [] if mostly_flaky else [each for column in evidence.columns for each in self._steps(column, failures)]

        def unexplained(cases: int) -> float:
            return _choose_bits(count + (cases & evidence.passed).bit_count(), count)

        while steps and len(region.conditions) < MOST_CONDITIONS:
            step = min(steps, key=lambda each: unexplained(region.cases & each.cases) + (price or 0.01) * each.bits)
            if unexplained(region.cases & step.cases) + price * step.bits >= unexplained(region.cases):
                break
            region.conditions[step.name] = region.conditions.get(step.name, Condition()).and_also(step.condition)
            region.cases &= step.cases
            region.bits += step.bits
            is_scalar = next(column.is_scalar for column in evidence.columns if column.name == step.name)
            steps = [each for each in steps if each.name != step.name or (is_scalar and each is not step)]
        region.bits += unexplained(region.cases)
        for size in evidence.sizes:
            region.bits += _choose_bits(count, (failures & size).bit_count()) / 2
        return region

    def _is_supported(self, failures: int) -> bool:
        return bool(failures & self._evidence.sure) or failures.bit_count() >= SUPPORT

    def _steps(self, column: Column, failures: int) -> Iterator[_Step]:
        """The conditions on one feature that all the failures meet."""
        if failures & ~column.present:
            return
        name, is_switch = column.name, column.name in (DTYPE, BACKWARD) or len(column.values) == 2
        bits = SWITCH_BITS if is_switch else CONDITION_BITS
        seen = [(value, cases) for value, cases in column.values if cases & failures]
        if len(seen) <= MOST_VALUES and all(self._is_supported(cases & failures) for _, cases in seen):
            more = (len(seen) - 1) * (1 if is_switch else VALUE_BITS)
            yield _Step(name, Condition(tuple(v for v, _ in seen)), union(cases for _, cases in seen), bits + more)
        for value, cases in column.values:
            if not cases & failures and cases & self._evidence.passed:
                yield _Step(name, Condition(none_of=(value,)), column.present & ~cases, bits + 3)
        for key, limits in (("min", column.minima), ("max", column.maxima)):
            if limit := self._limit(limits, failures):
                yield _Step(name, replace(Condition(), **{key: limit[0]}), limit[1], bits + 1)
        for condition, cases in column.remainders:
            if not failures & ~cases:
                yield _Step(name, condition, cases, bits + 2)

    def _limit(self, limits: list[tuple[float, int]], failures: int) -> tuple[Any, int] | None:
        """The tightest that holds. If the failures on that edge may be luck, one with a factor of two to spare."""
        at = next((at for at, (_, cases) in enumerate(limits) if not failures & ~cases), None)
        if at is None:
            return None
        edge, cases = limits[at]
        if self._is_supported(failures & cases & ~(limits[at - 1][1] if at else 0)):
            return edge, cases
        return next((each for each in limits[at + 1 :] if not abs(edge) / 2 < abs(each[0]) < 2 * abs(edge)), None)
