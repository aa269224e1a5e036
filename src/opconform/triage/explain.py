"""Finds by experiment which features a small failing case needs. Each claim is of one change to that case."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from opconform.cases.canonical import is_int
from opconform.cases.model import Call, Case, Fill, literal
from opconform.cases.names import GRADIENT, OUT
from opconform.cases.vocabulary import DTYPES, LAYOUTS
from opconform.declaration.axes import SPATIAL
from opconform.declaration.cost import case_cost
from opconform.declaration.features import (
    BACKWARD,
    DATA,
    DTYPE,
    LAYOUT,
    SECOND,
    default_of,
    extents,
    features,
    modes,
    optional_tensors,
    options,
    other_dtypes,
    plain_call,
)
from opconform.declaration.operator import COPY_DATA
from opconform.declaration.params import REQUIRED, Flag
from opconform.declaration.registry import OPERATORS, get_operator
from opconform.expectations.conditions import Condition
from opconform.results.model import Result, Status
from opconform.suites.generate import generate
from opconform.triage.probe import Probe
from opconform.triage.shrink import DTYPE_ORDER, vary
from opconform.triage.ways import Way

#: Sizes up to these are needed by most faults just to show, and so do not tell one fault from another.
SMALL_COUNT, SMALL_SIZE = 3, 8
MODULI = (2, 4, 8, 16, 32, 64, 128, 256)


class Strength(IntEnum):
    """How well a cure tells one fault from another."""

    OPTION = 0
    SIZE = 1
    DATA = 2
    DTYPE = 3


class Cure(NamedTuple):
    """A value of one feature with which the failure was gone."""

    name: str
    value: Any
    strength: Strength


@dataclass
class Explanation:
    needs: list[str] = field(default_factory=list)
    irrelevant: list[str] = field(default_factory=list)
    #: What another case must meet to be put down to this fault.
    conditions: dict[str, Condition] = field(default_factory=dict)
    #: The unusual things that it needs, without their values. One fault's small cases tend to share them.
    marks: set[str] = field(default_factory=set)
    #: Extents that may grow, for a roomier picture.
    free: list[str] = field(default_factory=list)
    cures: list[Cure] = field(default_factory=list)

    def fits(self, known: dict[str, Any]) -> bool:
        """Whether a call with these features meets the conditions, as far as it has such features."""
        return all(each.holds(known[name]) for name, each in self.conditions.items() if name in known)


def _listed(values: Sequence[Any]) -> str:
    words = [literal(value) if isinstance(value, tuple) else str(value) for value in values]
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"


def _unrelated_call(op: str) -> Call:
    """A small call of another operator, which only moves data."""
    kin = get_operator(op).kin
    others = [name for name, each in OPERATORS.items() if each.data is COPY_DATA and each.kin != kin]
    return plain_call(next(generate("smoke", others)).last)


class Explainer:
    """`found` holds what is known so far, also after `OutOfTime`."""

    def __init__(self, probe: Probe, case: Case, result: Result) -> None:
        self._imprecise, self._way = result.status is Status.IMPRECISE, Way(result)
        self.probe, self.case, self.call = probe, case, case.last
        self.now = features(case.last)
        self.found = Explanation()
        self._work = 8 * case_cost(case).work

    def _split(self, name: str, values: Any, base: Case | None = None) -> tuple[list[Any], list[Any]]:
        """The values with which it still fails, and those with which that failure is gone. Some may prove neither."""
        failing: list[Any] = []
        passing: list[Any] = []
        for value in values:
            candidate = vary(base or self.case, {name: value})
            if candidate is None or candidate == self.case or case_cost(candidate).work > self._work:
                continue
            result = self.probe.run(candidate)
            if self._way.is_gone(result):
                passing.append(value)
            elif self._way.persists(result):
                failing.append(value)
        return failing, passing

    def run(self) -> None:
        call, found = self.call, self.found
        if len(self.case.calls) > 1:
            self._sequence()
            return
        if call.repeat > 1:
            found.needs.append(f"many runs: it passed when run alone, and failed within {call.repeat} runs")
            found.marks.add("luck")
        if call.grad and self._split(BACKWARD, [False])[1]:
            found.needs.append("the backward pass")
            found.conditions[BACKWARD] = Condition(any_of=(True,))
        if call.is_second_order and self._split(SECOND, [False])[1]:
            found.needs.append("a second derivative")
            found.conditions[SECOND] = Condition(any_of=(True,))
            found.marks.add(SECOND)
        is_float = DTYPES[call.dtype].is_float
        self._choice(DTYPE, [name for name in DTYPE_ORDER if DTYPES[name].is_float == is_float or name == "f32"], "f32")
        for name, dtypes in other_dtypes(call).items():
            self._choice(name, dtypes, dtypes[0])
        for name in call.all_tensors:
            self._layout(name)
            self._data(name)
        for name in optional_tensors(call):
            self._changed_from(name, None, f"{OUT}=" if name == OUT else f"a {name}")
        for name, value in options(call).items():
            self._option(name, value)
        for name, size in extents(call).items():
            if not self._imprecise or size > SMALL_SIZE:  # whether rounding shows in a few elements is chance
                self._extent(name, size)

    def _sequence(self) -> None:
        self.found.marks.add("state")
        unrelated = _unrelated_call(self.call.op)
        if self._way.persists(self.probe.run(Case((*[unrelated] * (len(self.case.calls) - 1), self.call)), fresh=True)):
            self.found.needs.append("any earlier call, perhaps only because the last one then draws other data")
            return
        before = features(self.case.calls[-2])
        differences = [name for name, value in self.now.items() if literal(before.get(name)) != literal(value)]
        what = f"that differs in {', '.join(differences)}" if differences else "with the same arguments and other data"
        count = len(self.case.calls) - 1
        self.found.needs.append(
            f"an earlier call {what}" if count == 1 else f"{count} earlier calls, the last one {what}"
        )

    def _choice(self, name: str, values: Sequence[Any], usual: Any) -> None:
        current = self.now[name]
        failing, passing = self._split(name, values)
        if passing:
            self.found.needs.append(f"{name} {_listed([current, *failing])}")
            self.found.conditions[name] = Condition(any_of=(current, *failing))
            if current != usual:
                strength = Strength.DTYPE if name == DTYPE else Strength.OPTION
                self.found.cures += [Cure(name, value, strength) for value in passing]
                # A mode is the same across ranks; a dtype is one mark, whichever it is.
                value = "" if name == DTYPE else str(current).removeprefix("tri").replace("bilinear", "linear")
                self.found.marks.add(f"{name} {value}".strip())
        elif failing:
            self.found.irrelevant.append(name)

    def _layout(self, tensor: str) -> None:
        name = tensor + LAYOUT
        failing, passing = self._split(name, LAYOUTS)
        if "contiguous" in passing:
            self.found.needs.append(f"{name} {_listed([self.now[name], *failing])}")
            # On a tiny tensor some layouts are contiguous in all but name, so their passing says little.
            self.found.conditions[name] = Condition(any_of=(self.now[name], *failing))
            self.found.marks.add(name)
            self.found.cures.append(Cure(name, "contiguous", Strength.OPTION))
        elif telling := [layout for layout in passing if layout not in ("expanded", "broadcast")]:  # those change data
            self.found.needs.append(f"{name} not {_listed(telling)}")
        elif failing and not passing:
            self.found.irrelevant.append(name)

    def _data(self, tensor: str) -> None:
        name = tensor + DATA
        if self.now[name] is not None and not self._split(name, [None])[0]:
            self.found.needs.append(f"{name} such as {self.now[name]}")
            self.found.conditions[name] = Condition(none_of=(None,))
            self.found.marks.add("data")
            self.found.cures.append(Cure(name, None, Strength.DATA))
        elif tensor != GRADIENT and tensor == next(iter(self.call.tensors)):
            failing, passing = self._split(name, [Fill("ints", (1, 9)), Fill("uniform", (-4, -1))])
            if failing and not passing:
                self.found.irrelevant.append(name)

    def _changed_from(self, name: str, default: Any, words: str) -> None:
        failing, passing = self._split(name, [default])
        # The default may not fit so small an input, or the option may only make up for the input's size.
        growth = 1 if passing else SMALL_SIZE
        sizes = {each: size + growth for each, size in extents(self.call).items() if each in SPATIAL}
        roomy = None if failing else vary(self.case, sizes)
        if roomy is not None and self._way.persists(self.probe.run(roomy)):
            failing, passing_with_room = self._split(name, [default], roomy)
            passing = passing or passing_with_room
        if failing:
            self.found.irrelevant += [name] * (not passing)
            return
        self.found.conditions[name] = Condition(none_of=(default,))
        if passing:  # otherwise the default does not fit the other arguments, and nothing was learnt
            self.found.needs.append(words)
            self.found.cures.append(Cure(name, default, Strength.OPTION))
            self.found.marks.add(name)

    def _option(self, name: str, value: Any) -> None:
        default, choices = default_of(self.call, name), modes(self.call).get(name)
        if choices:
            self._choice(name, choices, default)
        elif default is REQUIRED or (default is None and value is not None and not self._fits(name, None)):
            self._required(name, value)
        elif value != default:
            self._changed_from(name, default, f"{name}={literal(value)}")
        else:
            is_flag = isinstance(value, bool) or isinstance(get_operator(self.call.op).params.get(name), Flag)
            others = [not value] if is_flag else [value + 1] if is_int(value) else []
            failing, passing = self._split(name, others)
            if passing and not is_int(value):
                self.found.needs.append(f"{name}={bool(value)}")
                self.found.conditions[name] = Condition(any_of=(value,))
            elif failing:
                self.found.irrelevant.append(name)

    def _fits(self, name: str, value: Any) -> bool:
        return vary(self.case, {name: value}) is not None

    def _required(self, name: str, value: Any) -> None:
        """An argument with no default, such as a kernel size: what matters is whether it is large, or negative."""
        items = [item for item in (value if isinstance(value, tuple) else (value,)) if is_int(item)]
        for limit, condition, word in (
            (max(items, default=0), Condition(min=max(items, default=0)), "large"),
            (min(items, default=0), Condition(max=-1), "negative"),
        ):
            if limit > SMALL_SIZE if word == "large" else limit < 0:
                nearer = limit - 1 if word == "large" else 0
                less = (
                    tuple(nearer if item == limit else item for item in value) if isinstance(value, tuple) else nearer
                )
                if self._split(name, [less])[1]:
                    self.found.needs.append(f"{name}={literal(value)} (not with {literal(less)})")
                    self.found.cures.append(Cure(name, less, Strength.SIZE))
                    self.found.conditions[name] = condition
                    self.found.marks.add(f"{word} {name}")

    def _least_failing(self, name: str, failing: int) -> int | None:
        """An error that grows with a size stops the shrinker above the size at which the fault sets in."""
        passing = 0
        while failing - passing > 1:
            middle = (failing + passing) // 2
            fails, passes = self._split(name, [middle])
            if not fails and not passes:
                return None
            failing, passing = (middle, passing) if fails else (failing, middle)
        return failing if passing else None

    def _extent(self, name: str, size: int) -> None:
        found, spatial = self.found, name.endswith(SPATIAL)
        smaller, below = self._split(name, [size - 1]) if size > 1 else ([], [])
        if smaller and size > SMALL_SIZE and (least := self._least_failing(name, size - 1)):
            size, below = least, [least - 1]
        nearby = {size + step for step in (1, 2, 3)} | {2 * size - 2, 2 * size - 1, 2 * size} if size > 1 else {2, 3}
        nearby |= {(size // m + step) * m for m in MODULI if m <= 2 * size for step in (1, 2)}
        failing, passing = self._split(name, sorted(each for each in nearby if each > size))
        if not below and not passing:
            found.irrelevant += [name] * bool(failing)
            found.free += [name] * bool(failing)
            return
        if not below and not failing and len(passing) > 1:
            found.needs.append(f"{name} {size} (not at {_listed(passing[:3])})")
            found.cures.append(Cure(name, passing[0], Strength.SIZE))
            found.conditions[name] = Condition(max=size, min=size)
            found.marks |= {"empty"} if size == 0 else set()
            return
        words, condition = _size_rule(size, failing, passing)
        found.conditions[name] = condition
        found.free += [name] * (not passing)
        regular = not passing or condition != Condition(min=size)
        if below and (regular or size > SMALL_COUNT):  # other sizes draw other data, which may hide the fault
            found.needs.append(f"{name} {words}")
        if below and regular and size > (SMALL_SIZE if spatial else SMALL_COUNT):
            found.marks.add(f"large {' '.join([*name.split()[:-1], 'size']) if spatial else name}")
            found.cures.append(Cure(name, size - 1, Strength.SIZE))


def _size_rule(size: int, failing: list[int], passing: list[int]) -> tuple[str, Condition]:
    """The simplest rule that fits every size that was tried from `size` up."""
    if not passing:
        return f"{size} or more" if failing else str(size), Condition(min=size)
    failing = [size, *failing]
    for modulus in MODULI:
        if all(each % modulus == 0 for each in passing) and all(each % modulus for each in failing):
            return f"above {size - 1} and not a multiple of {modulus}", Condition(min=size, not_multiple_of=modulus)
        if all(each % modulus for each in passing) and all(each % modulus == 0 for each in failing):
            return f"from {size} and a multiple of {modulus}", Condition(min=size, multiple_of=modulus)
    return f"{_listed(failing[:4])}, but not {_listed([size - 1, *passing[:3]])}", Condition(min=size)
