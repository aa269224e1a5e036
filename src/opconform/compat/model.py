"""What the supervisor and a file's process tell each other. No torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from opconform.cases.model import Call, Shape

TestStatus = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class TestOptions:
    """How every file of a run is to be run."""

    #: The real device's index. None is the stand-in.
    npu: int | None = None
    #: The name of the backend that takes our operators, if the NPU does not keep them.
    routed_to: str | None = None
    strict: bool = False
    keyword: str = ""


class SourceLine(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class StrictFinding(NamedTuple):
    place: SourceLine
    kind: str
    message: str


@dataclass
class TestOutcome:
    file: str
    #: `Class::test`, or empty for the file as a whole.
    name: str
    status: TestStatus = "passed"
    reason: str = ""
    details: str = ""
    seconds: float = 0.0
    findings: list[StrictFinding] = field(default_factory=list)
    routed_calls: int = 0

    @property
    def id(self) -> str:
        return f"{self.file}::{self.name}" if self.name else self.file


class Collected(NamedTuple):
    names: list[str]


class Started(NamedTuple):
    name: str


class RoutedCall(NamedTuple):
    """A call for the backend. Its tensors, and then its results, are in the file at `path`."""

    call: Call
    path: str
    #: Each tensor's shape and strides in its flat buffer.
    views: dict[str, tuple[Shape, Shape]]
    #: The gradients wanted. None of them means the forward results.
    wrt: tuple[str, ...] = ()


class RoutedReply(NamedTuple):
    status: Literal["done", "unsupported", "raised", "wrong"]
    message: str = ""
    #: The built-in exception that the kernel's own derives from.
    kind: str = "RuntimeError"
