"""The failures that are put down to one fault."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from opconform.cases.model import Call, Case
from opconform.expectations.conditions import Condition
from opconform.results.model import Result, Status, Symptom
from opconform.specs.features import BACKWARD, DTYPE, features
from opconform.triage.explain import Explanation
from opconform.triage.probe import Kind
from opconform.triage.shrink import simplicity

#: One fault can show in any of these ways, depending on the case.
_RELATED = {Symptom.VALUES, Symptom.SHAPE}
#: Marks that a small case may need only to make the fault visible.
_INCIDENTAL = ("data", "large ", "dtype")


@dataclass
class Failure:
    result: Result
    case: Case

    def __post_init__(self) -> None:
        self.kind = Kind.of(self.result)
        self.call: Call = self.result.suspects(self.case)[-1]
        self.features = features(self.call)


@dataclass
class Example:
    """A small case that fails in a new process, and what it needs."""

    case: Case
    result: Result
    explanation: Explanation = field(default_factory=Explanation)
    notes: list[str] = field(default_factory=list)
    #: Whether the experiments came to an end, so that the conditions can be trusted with other cases.
    settled: bool = False


@dataclass
class Rule:
    """Which failures one example accounts for, without running them again."""

    op: str
    kind: Kind
    conditions: dict[str, Condition]
    specific: bool
    members: list[Failure] = field(default_factory=list)

    def covers(self, failure: Failure) -> bool:
        known = failure.features
        if failure.call.op != self.op or not _compatible(self.kind, failure.kind, self.specific):
            return False
        return all(name in known and each.holds(known[name]) for name, each in self.conditions.items())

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


def _compatible(first: Kind, second: Kind, specific: bool) -> bool:
    """Whether a fault that showed as `first` could also show as `second`.

    The more specific its trigger, the safer it is to take another symptom under that trigger for the same fault.
    """
    if first == second:
        return True
    if Status.WRONG not in (first.status, second.status) and first.status is not second.status:
        return False
    if not {first.symptom, second.symptom} <= _RELATED:
        return specific and first.symptom is not None and first.symptom is second.symptom
    return specific or (first.tensor == second.tensor and first.symptom is second.symptom)


class Cluster:
    def __init__(self, example: Example) -> None:
        self.example = example
        self.examples: list[Example] = []
        self.rules: list[Rule] = []

    @property
    def members(self) -> list[Failure]:
        return [member for rule in self.rules for member in rule.members]

    @property
    def keeps_state(self) -> bool:
        return bool(self.example.explanation.marks & {"state", "luck"})

    def add(self, example: Example, source: Failure) -> Rule:
        """Takes an example, with the failure that it was shrunk from. The rule that it returns covers both."""
        explanation = example.explanation
        widened = {
            name: condition.widened(source.features[name])
            for name, condition in explanation.conditions.items()
            if name in source.features
        }
        conditions = {name: condition for name, condition in widened.items() if condition != Condition()}
        rule = Rule(source.call.op, source.kind, conditions, bool(explanation.marks - {"dtype"}), [source])
        self.rules.append(rule)
        self.examples.append(example)
        self.example = min(self.example, example, key=_rank)
        return rule

    def has_precision_of(self, failure: Failure) -> bool:
        """One lower precision in one kin of operators is one fault, wherever it shows."""
        kinds = (Kind.of(example.result) for example in self.examples)
        wanted = (Status.IMPRECISE, failure.kind.message)
        return failure.kind.status is Status.IMPRECISE and any((each.status, each.message) == wanted for each in kinds)

    def absorb(self, other: Cluster) -> None:
        self.rules += other.rules
        self.examples += other.examples
        self.example = min(self.example, other.example, key=_rank)

    def accepts(self, example: Example) -> bool:
        """Whether another small case shows this same fault."""
        return any(_same_fault(own, example) or _same_fault(example, own) for own in self.examples)


def _rank(example: Example) -> tuple[Any, ...]:
    return (
        not example.settled,
        example.result.status is Status.IMPRECISE,
        len(example.explanation.marks),
        simplicity(example.case),
    )


def _same_fault(first: Example, second: Example) -> bool:
    """They need the same unusual things; or `second` needs those of `first`, and only incidental ones more."""
    ours, theirs = first.explanation.marks, second.explanation.marks
    if first.case == second.case or (ours & {"state", "luck"} and theirs & {"state", "luck"}):
        return True
    if not (first.settled and second.settled):
        return False
    if not _compatible(Kind.of(first.result), Kind.of(second.result), bool(ours - {"dtype"})):
        return False
    core = _essential(ours)
    if ours == theirs or (core and core == _essential(theirs)):
        return True
    if first.result.status is Status.IMPRECISE and not core and not _essential(theirs):
        return True  # with harsher data, a lower precision gives plainly wrong values
    if not ours <= theirs:
        return False
    known = features(second.case.last)
    meets = all(each.holds(known[name]) for name, each in first.explanation.conditions.items() if name in known)
    return meets or (bool(ours) and not _essential(theirs - ours))


def _essential(marks: set[str]) -> set[str]:
    return {mark for mark in marks if not mark.startswith(_INCIDENTAL)}
