"""What was found of one case: a line of `results.jsonl`."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from opconform.cases.layouts import PERMUTED, layout_of
from opconform.cases.model import Call, Case
from opconform.cases.names import INDICES, is_result
from opconform.results.error_text import telling_lines
from opconform.results.metrics import Metrics
from opconform.results.stored import Element, spelled, validated

#: Tells the reader of a crash that its case does not repeat it.
STRAY_CRASH = "The last case does not fail alone: the crash depends on luck, or on this worker's earlier cases"
#: Tells the reader of an error for lack of device memory that its case does not repeat it.
LEAK = "The case passes in a new process: this worker's earlier cases left memory in use"


class Status(str, Enum):
    PASS = "pass"
    IMPRECISE = "imprecise"
    WRONG = "wrong"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    UNSUPPORTED = "unsupported"
    FALLBACK = "fallback"
    UNDECIDED = "undecided"
    SKIPPED = "skipped"
    INVALID = "invalid"

    def __str__(self) -> str:
        return self.value

    @property
    def fails(self) -> bool:
        return self in FAILURES

    @property
    def checked(self) -> bool:
        """Whether the backend was put to the test."""
        return self is Status.PASS or self in FAILURES


FAILURES = frozenset({Status.IMPRECISE, Status.WRONG, Status.ERROR, Status.CRASH, Status.TIMEOUT})


class Symptom(str, Enum):
    """The way in which a result is `wrong` or `imprecise`.

    The values are stored in results and expectations files, so none may be renamed. A new one ranks as a wrong result
    unless `harm.py` says otherwise, and `triage/script_checks.py` needs a way to show it.
    """

    VALUES = "values"
    STATISTICS = "statistics"  # each element is within its bound, but not all of them together
    TYPE = "type"
    DTYPE = "dtype"
    SHAPE = "shape"
    MUTATION = "mutation"  # an input changed, or the poison around it
    OVERWRITTEN = "overwritten"  # an earlier call's result changed
    ALIASED = "aliased"  # the output is an input, or a view of one, where torch copies
    ACCEPTED = "accepted"  # a call that must raise did not
    DESTINATION = "destination"  # the result is not in `out`, or in the tensor of a call in place
    FORMAT = "format"  # the memory format is not torch's, under --check-strides

    def __str__(self) -> str:
        return self.value


OF_VALUES = (Symptom.VALUES, Symptom.STATISTICS)


@dataclass(frozen=True)
class Worst:
    """The element that is furthest outside its bound."""

    index: tuple[int, ...]
    got: Element
    expected: Element
    bound: float

    @property
    def relative_error(self) -> float:
        if not (math.isfinite(self.got) and math.isfinite(self.expected)):
            return math.inf
        return abs(self.got - self.expected) / (max(abs(self.got), abs(self.expected)) or 1)


@dataclass
class Result:
    """What was found of a case. The judge makes one for each call, which has no `case` until `about` gives it one."""

    case: str = field(default="", kw_only=True)
    status: Status
    #: All that a reader is told. Code takes its facts from the other fields, and never from this text.
    reason: str | None = None
    symptom: Symptom | None = None
    #: The result or derivative at fault, or the argument that was changed. `cases.names` has the names.
    tensor: str | None = None
    worst: Worst | None = None
    #: How many of how many elements are wrong.
    wrong: int | None = None
    elements: int | None = None
    #: Which call of a sequence failed, and on which of its runs. Both count from 1, and are left out if they are 1.
    call: int | None = None
    attempt: int | None = None
    #: For a pass: the largest error beyond output rounding, as a share of its bound.
    closeness: float | None = None
    #: The time that the backend took: the fastest run of each call, forward and backward.
    device_seconds: float | None = None
    #: For each tensor that asked for an NPU format, the one that it really had.
    formats: dict[str, str] | None = None
    #: Facts of the case's last call, so that reports need not parse it. `layout` is the first unusual one.
    op: str = ""
    dtype: str = ""
    layout: str = ""
    mode: str | None = None
    backward: bool = False
    origin: str | None = None
    #: Results that share it ran in one process, in the order of the journal.
    worker: str | None = None
    #: The reason that an expectations file gives for this failure.
    known: str | None = None
    #: Other results whose values are wrong too, beside `tensor`.
    also: list[str] | None = None
    #: The largest error in any wrong result, as a share of that result's largest value: at most 2, or infinite.
    error: float | None = None
    #: Whether the baseline fails this case in the same way.
    inherited: bool = False
    #: A lower precision that can cause this `wrong` result, though the error is too large or too sparse to be sure.
    possible_cause: str | None = None
    #: What went wrong, without what `reason` goes on to say about the call, the run or the process. It starts out as
    #: `reason`, and stays as it is when that is added to.
    message: str = ""
    #: For an `imprecise` result: the lower precision that explains it, as `--allow` names it.
    precision: str | None = None
    #: For an `error`: the name of the exception's type.
    exception: str | None = None
    #: For a `crash`: whether the last case passed when it ran again alone.
    is_stray_crash: bool = False
    #: For a case that was not checked: whether the backend ran the forward pass, and declined only the backward one.
    lacks_backward: bool = False
    #: For a pass: how a result's memory format differs from torch's. With `--check-strides` that is a failure.
    odd_format: str | None = None
    #: The path of the layer that made the call, where it is known.
    module: str | None = None
    #: For a call of a watched program: the step that it belongs to, from 1.
    step: int | None = None
    #: With `--metrics`: the errors of each tensor of the last call that ran, and those of the baseline.
    metrics: dict[str, Metrics] | None = None
    baseline_metrics: dict[str, Metrics] | None = None

    def __post_init__(self) -> None:
        self.message = self.message or self.reason or ""

    def __getstate__(self) -> dict[str, Any]:
        """What travels from a worker. Most fields are None or False, and the class has those as defaults."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    @classmethod
    def of(cls, case: Case, status: Status, reason: str | None = None, **details: Any) -> Result:
        return cls(status, reason, **details).about(case)

    def about(self, case: Case, **changes: Any) -> Result:
        """A copy that names the case, and has the facts of its last call."""
        call = case.last
        layouts = [tensor.layout for tensor in call.tensors.values()] + ([call.grad.layout] if call.grad else [])
        layout = next((layout for layout in layouts if layout != "contiguous"), "contiguous")
        result = object.__new__(Result)  # several times quicker than `replace`, and every case comes by here
        vars(result).update(
            vars(self),
            case=case.id,
            op=call.op,
            dtype=call.dtype,
            layout=PERMUTED if layout_of(layout).name == PERMUTED else layout,
            mode=" ".join([value for value in call.args.values() if isinstance(value, str)]) or None,
            backward=call.grad is not None,
            **changes,
        )
        return result

    @property
    def fails_run(self) -> bool:
        return self.status.fails and self.known is None and not self.inherited

    @property
    def synopsis(self) -> str:
        """One line. Of an exception's text it has the part that names the cause, wherever that stands."""
        if self.status is Status.ERROR:
            return " ".join(telling_lines(self.reason or ""))
        if self.status in (Status.CRASH, Status.TIMEOUT):
            return self.message
        return (self.reason or "").partition("\n")[0]

    @property
    def has_odd_indices(self) -> bool:
        """Whether the indices have another dtype or shape than torch's, and nothing else is wrong."""
        return self.tensor == INDICES and self.symptom in (Symptom.DTYPE, Symptom.SHAPE)

    @property
    def lower_precision(self) -> str | None:
        """The lower precision that explains this failure, or may."""
        return self.precision or self.possible_cause

    @property
    def relative_error(self) -> float:
        """`error`, or for a result that was stored without one, that of its worst element."""
        return self.error if self.error is not None else self.worst.relative_error if self.worst else 0.0

    @property
    def tried_backward(self) -> bool:
        """For a checked case. One whose forward pass failed may have no backward pass at all."""
        gradients = [name for name in (self.tensor, *(self.also or ())) if name and not is_result(name)]
        return self.backward and (self.status is Status.PASS or bool(gradients))

    def calls_run(self, case: Case) -> tuple[Call, ...]:
        """The case's calls up to the one that failed; all of them after a crash, which does not say which it was."""
        return case.calls[: self.call or 1] if self.symptom or self.call else case.calls

    def suspects(self, case: Case) -> tuple[Call, ...]:
        """The calls that may have failed."""
        calls = self.calls_run(case)
        return calls[-1:] if self.symptom or self.call else calls

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: NaN and the infinities are spelled as strings."""
        data = self.__getstate__()
        if self.message in ("", self.reason):
            del data["message"]
        if self.worst is not None:
            data["worst"] = {name: spelled(value) for name, value in vars(self.worst).items()}
        if self.error is not None:
            data["error"] = spelled(self.error)
        for key in ("metrics", "baseline_metrics"):
            if key in data:
                data[key] = {name: vars(each) for name, each in data[key].items()}
        return data

    @classmethod
    def from_json(cls, data: Any) -> Result:
        """Raises ValueError for anything that is no result."""
        result = validated(data, cls)
        if not result.case:  # only a verdict may lack it, and none is stored
            raise ValueError("Object missing required field `case`")
        return result


def too_large_for_the_device(result: Result) -> Result:
    """What becomes of the error of a case that ran out of memory with the device to itself."""
    reason = f"too large for the device: {result.synopsis[:300]}"
    return replace(
        result, status=Status.SKIPPED, reason=reason, message=reason, call=None, attempt=None, exception=None
    )
