"""Gathers what one test did, and says what it failed to prove."""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opconform.cases.model import Arguments
from opconform.compat import blanks, places
from opconform.compat.model import SourceLine, StrictFinding
from opconform.compat.strict.assertions import Listener, listening
from opconform.compat.strict.bounds import JudgedCall, run_tapped
from opconform.compat.strict.comparisons import ARRAYS, Comparisons, holds_values, is_sequence
from opconform.compat.strict.inputs import InputAudit
from opconform.compat.strict.provenance import Provenance, origins_of
from opconform.compat.values import in_backward, is_on_npu, tensors_in
from opconform.engine.referee import Referee
from opconform.engine.settings import CheckSettings
from opconform.errors import CaseError
from opconform.intercept.spellings import in_families
from opconform.numerics.allowances import TF32, Allowances

_ASSERTS_EQUALITY = re.compile(r"(?!.*Not).*(equal|close)", re.IGNORECASE)
#: These ask what an object is, and look at none of its values.
_ASSERTS_IDENTITY = re.compile(r"assert(Not)?Is.*")
_COMPARISONS = ("equal", "allclose", "isclose", "eq", "__eq__")
_DIFFERENCES = ("sub", "__sub__")
_READS = (*_COMPARISONS, "item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__")


@dataclass
class _TestRecord:
    """What one test did."""

    comparisons: Comparisons
    #: Findings by the bounds, which stand even if the test fails.
    wrong: list[StrictFinding] = field(default_factory=list)
    inputs: InputAudit = field(default_factory=InputAudit)
    weak_checks: list[StrictFinding] = field(default_factory=list)
    checks: bool = False
    #: Whether a check was given values, or a truth value that may stand for some.
    asserts_values: bool = False
    asserts_truth: bool = False
    reads_values: bool = False
    #: The first call of an operator on the device, and whether any value came back from there.
    first_call: tuple[SourceLine, str] | None = None
    reads_device: bool = False
    #: The numbers of its operators' results.
    results: set[int] = field(default_factory=set)
    sizes_in_numpy: set[int] = field(default_factory=set)
    runs_backward: bool = False


class Audit(Listener):
    def __init__(self, settings: CheckSettings, *, on_hardware: bool, referee: Referee | None = None) -> None:
        self._settings, self._on_hardware, self._referee = settings, on_hardware, referee or Referee()
        self._provenance = Provenance(lambda left, right: self._record.comparisons.add_if_agreeing(left, right))
        self._record = _TestRecord(Comparisons(self._provenance))
        self._judging = threading.RLock()
        self._backward_passes: list[tuple[JudgedCall, Tensor, dict[str, Tensor]]] = []
        blanks.watch_numpy()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with listening(self):
            yield

    def run(self, op: str, args: Arguments, run: Callable[[Arguments], Any]) -> Any:
        """Make one call of an operator on the device, and judge it."""
        judged = self._prepare(op, args)
        result = run_tapped(run, args, partial(self._queue_backward, judged)) if judged else run(args)
        self._provenance.follow(op, tensors_in(list(args.values())), result, ours=True)
        if judged:
            with self._judging:
                record, number = self._record, max(origins_of(result), default=-1)
                if finding := judged.forward(result):
                    record.wrong.append(finding)
                record.first_call = record.first_call or (judged.place, op)
                record.results.add(number)
                record.inputs.forward(judged, number)
        return result

    def judge(self, op: str, args: Arguments, run: Callable[[Arguments], Any]) -> Any:
        """Make a call that the test may not be about. It is judged, but its inputs are not audited."""
        judged = None if self._provenance.in_assertion else self._prepare(op, args)
        if judged is None:
            return run(args)
        result = run_tapped(run, args, partial(self._queue_backward, judged))
        with self._judging:
            self._record.wrong += filter(None, [judged.forward(result)])
        return result

    def _prepare(self, op: str, args: Arguments) -> JudgedCall | None:
        if self._on_hardware and torch.is_autocast_enabled("npu"):  # it computes in another dtype than it is given
            return None
        try:
            return JudgedCall(op, args, self._current_settings(), self._referee, places.here())
        except CaseError:
            return None

    def _current_settings(self) -> CheckSettings:
        """HF32 is on by default, and is the test's own choice."""
        if self._on_hardware and import_module("torch_npu").npu.conv.allow_hf32:
            return replace(self._settings, allow=self._settings.allow | Allowances.parse([TF32]))
        return self._settings

    def _queue_backward(self, judged: JudgedCall, incoming: Tensor, gradients: dict[str, Tensor]) -> None:
        self._backward_passes.append((judged, incoming, gradients))

    def _judge_backward_passes(self) -> None:
        """Once autograd has finished, so that the reference does not run inside it."""
        with self._judging:
            while self._backward_passes and not in_backward():
                judged, incoming, gradients = self._backward_passes.pop(0)
                if finding := judged.backward(incoming, gradients):
                    self._record.wrong.append(finding)
                if in_families(judged.call.op):
                    self._record.inputs.backward(judged, incoming)
                    self._record.runs_backward = True

    def saw(self, name: str, operands: list[Tensor], result: Any, *, ours: bool = False) -> Any:
        """Hear of any other torch call, and return its result."""
        if name in ("backward", "grad"):
            self._judge_backward_passes()
        record, provenance = self._record, self._provenance
        on_device = any(map(is_on_npu, operands))
        target = operands[0] if name == "__setitem__" else result
        if name in _READS or (isinstance(target, Tensor) and not is_on_npu(target)):
            record.reads_device |= on_device
            provenance.read |= origins_of(operands)
        elif operands and not on_device and isinstance(target, Tensor) and target.grad_fn:
            record.reads_device = True  # its gradient comes back to the CPU unseen
        if provenance.in_assertion:
            return result
        record.reads_values |= name in _READS
        if isinstance(result, np.ndarray) and origins_of(operands):
            record.sizes_in_numpy.add(result.size)
        elif in_families(name) and operands and operands[0].numel() in record.sizes_in_numpy:
            record.comparisons.has_others = True  # the input may be that result, back from NumPy
        if len(operands) == 2 and self._is_comparison(name, operands, result):
            provenance.read |= origins_of(operands)
            return result
        return provenance.follow(name, operands, result, ours=ours)

    def _is_comparison(self, name: str, operands: list[Tensor], result: Any) -> bool:
        sides = [origins_of(each) for each in operands]
        if name in _DIFFERENCES and all(sides):
            if any(map(is_on_npu, operands)) and not all(max(side) in self._provenance.ours for side in sides):
                return False  # a step of an optimiser, say
            return self._record.comparisons.add_if_agreeing(*operands)
        if name in _COMPARISONS and not (all(sides) and result is False):  # such a test wants them to differ
            self._record.comparisons.add(*operands)
        return name in _COMPARISONS

    def inside(self, within: bool) -> None:
        self._provenance.in_assertion = within

    def statement(self) -> None:
        self._record.checks = self._record.asserts_truth = True

    def predicate(self, name: str, arguments: list[Any]) -> None:
        self._record.reads_values = True
        self._provenance.read |= origins_of(arguments)
        if len(arguments) < 2:
            return
        left, right = arguments[:2]
        if origins_of(left) and origins_of(right):
            self._record.comparisons.add_if_agreeing(left, right)
        else:
            self._record.comparisons.add(left, right)

    def assertion(self, name: str, arguments: list[Any]) -> None:
        record = self._record
        subjects = [] if _ASSERTS_IDENTITY.fullmatch(name) else arguments[:2]
        record.checks = True
        self._provenance.read |= origins_of(subjects)
        record.asserts_values |= "gradcheck" in name or any(map(holds_values, subjects))
        record.asserts_truth |= any(isinstance(each, (int, list, np.generic)) for each in subjects)
        if len(subjects) == 2 and _ASSERTS_EQUALITY.match(name):
            self._compare(name, *subjects)
        elif name.startswith(("assertLess", "assertGreater")):
            self._provenance.vouched |= origins_of(subjects)

    def _compare(self, name: str, left: Any, right: Any) -> None:
        if isinstance(left, ARRAYS) and left is right and not origins_of(left):
            self._weak_check("self-comparison", f"{name} compares a value with itself")
        elif not (is_sequence(left) and is_sequence(right)):
            self._record.comparisons.add(left, right)
        else:
            if len(left) != len(right) and name == "assertRtolEqual":
                message = f"{name} is given {len(left)} and {len(right)} items, and ignores the extra ones"
                self._weak_check("unequal lengths", message)
            elif not left and name == "assertRtolEqual":
                self._weak_check("no comparison", f"{name} compares nothing: both sequences are empty")
            for pair in zip(left, right):
                self._compare(name, *pair)

    def _weak_check(self, kind: str, message: str) -> None:
        self._record.weak_checks.append(StrictFinding(places.here(), kind, message))

    def take_findings(self, test: Any, *, passed: bool) -> list[StrictFinding]:
        """At the end of a test: one finding of each kind for each line."""
        self._judge_backward_passes()
        record, self._record = self._record, _TestRecord(Comparisons(self._provenance))
        findings = record.wrong + (self._weaknesses(record, test) if passed else [])
        firsts = {(each.place, each.kind): each for each in reversed(findings)}
        return [each for each in dict.fromkeys(findings) if firsts[each.place, each.kind] == each]

    def _weaknesses(self, record: _TestRecord, test: Any) -> list[StrictFinding]:
        findings = list(record.weak_checks)
        if record.asserts_values or (record.asserts_truth and record.reads_values):
            findings += record.inputs.findings(self._provenance.read)
        findings += record.comparisons.findings()
        if record.first_call and record.asserts_values and not (record.reads_device or findings):
            place, op = record.first_call
            message = f"the test compares nothing from the device: the result of {op} is never read"
            findings.append(StrictFinding(place, "no comparison", message))
        if (on_cpu := record.comparisons.both_on_cpu) and not (record.comparisons.has_others or findings):
            is_dropped = record.results and not (record.results & self._provenance.vouched or record.runs_backward)
            if record.checks and (is_dropped or not record.reads_device):
                message = "the test compares nothing from the device: both sides were computed on the CPU"
                findings.append(StrictFinding(on_cpu, "no comparison", message))
        if not record.checks and (code := getattr(inspect.unwrap(test), "__code__", None)):
            place = places.place_at(code.co_filename, code.co_firstlineno)
            findings.append(StrictFinding(place, "no comparison", "the test compares nothing: no assertion ran"))
        return findings
