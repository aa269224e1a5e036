"""The failures that are put down to one fault."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from opconform.cases.model import Call, Case
from opconform.cases.names import OUTPUT, is_result
from opconform.declaration.features import BACKWARD, DTYPE, features
from opconform.expectations.conditions import Condition
from opconform.results.harm import error_size
from opconform.results.model import Result, Status, Symptom
from opconform.triage.explain import Explanation
from opconform.triage.shrink import simplicity
from opconform.triage.ways import VANISHING_LOSS, Kind

#: One fault can show in any of these ways, depending on the case.
_RELATED = {Symptom.VALUES, Symptom.SHAPE}
#: Marks that a small case may need only to make the fault visible.
_INCIDENTAL = ("data", "large ", "dtype")
#: An example with an error of this size stands for its fault before a smaller one with less.
GROSS_ERROR = 0.005
MOSTLY = 0.8


@dataclass
class Failure:
    result: Result
    case: Case
    #: The case without the triggers of known faults, or in a wider dtype, where it still fails so.
    rest: Failure | None = None
    #: The first rule whose trigger was taken out of it, and all those that it was tested against.
    presumed: Rule | None = None
    ruled_out: list[Rule] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.kind = Kind.of(self.result)
        self.call: Call = self.result.suspects(self.case)[-1]
        self.features = features(self.call)

    @property
    def current(self) -> Failure:
        return self.rest or self

    @property
    def may_need_history(self) -> bool:
        return len(self.case.calls) > 1 or self.result.attempt is not None


@dataclass
class Example:
    """A small case that fails in a new process, and what it needs."""

    case: Case
    result: Result
    explanation: Explanation = field(default_factory=Explanation)
    notes: list[str] = field(default_factory=list)
    #: Whether the experiments came to an end, so that the conditions can be trusted with other cases.
    settled: bool = False

    @property
    def kind(self) -> Kind:
        return Kind.of(self.result)

    @property
    def is_specific(self) -> bool:
        return bool(self.explanation.marks - {"dtype"})

    @property
    def keeps_state(self) -> bool:
        return bool(self.explanation.marks & {"state", "luck"})


@dataclass(eq=False)
class Rule:
    """Which failures of one operator an example may account for, and those that it was shown to."""

    example: Example
    op: str
    kind: Kind
    conditions: dict[str, Condition] = field(default_factory=dict)
    members: list[Failure] = field(default_factory=list)

    def selects(self, failure: Failure) -> bool:
        known = failure.features
        meets = (name in known and each.holds(known[name]) for name, each in self.conditions.items())
        return failure.call.op == self.op and all(meets)

    def covers(self, failure: Failure) -> bool:
        return _compatible(self.kind, failure.kind, self.example.is_specific) and self.selects(failure)

    def admit(self, failure: Failure) -> None:
        """Taking one fault's trigger out of a case can put in another's. The case itself then has the first."""
        owner = self if failure.presumed is None or self.selects(failure) else failure.presumed
        owner.conditions = _widened(owner.conditions, failure)
        owner.members.append(failure)

    def pattern(self) -> dict[str, Any]:
        """An expectations entry that is as narrow as the conditions, and the members' statuses and results."""
        where = {name: condition.to_toml() for name, condition in self.conditions.items()}
        entry: dict[str, Any] = {
            "op": self.op,
            **{name: where.pop(name) for name in (DTYPE, BACKWARD) if name in where},
        }
        entry["status"] = sorted({str(member.result.status) for member in self.members})
        if all(tensors := {member.result.tensor for member in self.members}):
            entry["tensor"] = sorted(map(str, tensors))
        entry = {
            key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in entry.items()
        }
        return {**entry, "where": where} if where else entry


def _widened(conditions: dict[str, Condition], failure: Failure) -> dict[str, Condition]:
    known = failure.features
    widened = {name: condition.widened(known[name]) for name, condition in conditions.items() if name in known}
    return {name: condition for name, condition in widened.items() if condition != Condition()}


def _compatible(first: Kind, second: Kind, specific: bool) -> bool:
    """Whether a fault that showed as `first` could also show as `second`.

    The more specific its trigger, the safer it is to take another symptom under that trigger for the same fault.
    """
    if first == second:
        return True
    if not (specific and first.status is second.status is Status.WRONG):
        return False
    if {first.symptom, second.symptom} <= _RELATED:  # the backward pass is a kernel of its own
        return is_result(first.tensor) == is_result(second.tensor)
    return first.symptom is second.symptom


class Cluster:
    def __init__(self, example: Example) -> None:
        self.example = example
        self.examples: list[Example] = []
        self.rules: list[Rule] = []
        #: The lower precision that is its cause.
        self.precision: str | None = None

    @classmethod
    def of(cls, example: Example, members: Iterable[Failure]) -> Cluster:
        cluster = cls(example)
        for member in members:
            cluster.add_unconditionally(member)
        return cluster

    @property
    def members(self) -> list[Failure]:
        return [member for rule in self.rules for member in rule.members]

    @property
    def keeps_state(self) -> bool:
        return self.example.keeps_state

    def add(self, example: Example, source: Failure) -> Rule:
        """Takes an example, with the failure that it was shrunk from. The rule that it returns covers both."""
        start = source.current
        rule = Rule(example, start.call.op, start.kind, _widened(example.explanation.conditions, start))
        rule.admit(source)
        self.rules.append(rule)
        self.examples.append(example)
        self.example = min(self.example, example, key=_rank)
        return rule

    def prefers(self, example: Example) -> bool:
        """Whether it would take the place of the cluster's own."""
        return _rank(example) < _rank(self.example)

    def add_unconditionally(self, failure: Failure) -> None:
        rule = next((each for each in self.rules if each.op == failure.call.op and not each.conditions), None)
        if rule is None:
            self.rules.append(rule := Rule(self.example, failure.call.op, failure.kind))
        rule.members.append(failure)

    def absorb(self, other: Cluster) -> None:
        self.rules += other.rules
        self.examples += other.examples
        self.example = min(self.example, other.example, key=_rank)

    def accepts(self, example: Example) -> bool:
        """Whether another small case shows this same fault."""
        return any(_same_fault(own, example) or _same_fault(example, own) for own in self.examples)

    def spoils_the_gradient_of(self, other: Cluster) -> bool:
        """Whether the other's cases are the few of this fault in which the output is right by luck."""
        ours, theirs = self.example, other.example
        if ours.kind.tensor != OUTPUT or is_result(theirs.kind.tensor) or ours.kind.symptom not in _RELATED:
            return False
        backward = [member.result for member in self.members if theirs.kind.tensor in member.call.derivatives]
        both = sum(theirs.kind.tensor in (result.also or ()) for result in backward)
        is_usual = both > max(MOSTLY * len(backward), 2 * len(other.members))
        return is_usual and ours.is_specific and _need_the_same(ours, theirs)


def _rank(example: Example) -> tuple[Any, ...]:
    is_slight = error_size(example.result) < GROSS_ERROR
    return not example.settled, is_slight, len(example.explanation.marks), simplicity(example.case)


def _same_fault(first: Example, second: Example) -> bool:
    if first.case == second.case or (first.keeps_state and second.keeps_state):
        return True
    smaller, larger = sorted(min(error_size(each.result), 1) for each in (first, second))
    has_one_trigger = first.is_specific and first.explanation.marks == second.explanation.marks
    if smaller < larger / VANISHING_LOSS and not has_one_trigger:
        return False
    return _compatible(first.kind, second.kind, first.is_specific) and _need_the_same(first, second)


def _need_the_same(first: Example, second: Example) -> bool:
    """They need the same unusual things; or `second` needs those of `first`, and only incidental ones more."""
    ours, theirs = first.explanation.marks, second.explanation.marks
    if not (first.settled and second.settled):
        return False
    core = essential(ours)
    if ours == theirs or (core and core == essential(theirs)):
        return True
    if not ours <= theirs:
        return False
    return first.explanation.fits(features(second.case.last)) or (bool(ours) and not essential(theirs - ours))


def essential(marks: set[str]) -> set[str]:
    return {mark for mark in marks if not mark.startswith(_INCIDENTAL)}
