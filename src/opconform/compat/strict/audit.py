"""Gathers what one test did, and says what it failed to prove."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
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
from opconform.compat.model import Finding, Place
from opconform.compat.strict.assertions import Listener, listening
from opconform.compat.strict.bounds import JudgedCall, run_tapped
from opconform.compat.strict.provenance import Origins, Provenance, origins_of
from opconform.compat.values import is_on_npu
from opconform.engine.settings import Settings
from opconform.errors import CaseError
from opconform.numerics.allowances import TF32, Allowances

_ASSERTS_EQUALITY = re.compile(r"(?!.*Not).*(equal|close)", re.IGNORECASE)
_COMPARISONS = ("equal", "allclose", "isclose", "eq", "__eq__")
_DIFFERENCES = ("sub", "__sub__")
_READS = (*_COMPARISONS, "item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__")
_ARRAYS = (Tensor, np.ndarray)


@dataclass
class _Record:
    """One test's doings."""

    #: Findings by the bounds, which stand even if the test fails.
    wrong: list[Finding] = field(default_factory=list)
    #: Findings about inputs, which matter only if the test looks at values.
    weak_inputs: list[Finding] = field(default_factory=list)
    weak_checks: list[Finding] = field(default_factory=list)
    constant: dict[str, Finding] = field(default_factory=dict)
    #: Operators that were given varied values at least once.
    varied: set[str] = field(default_factory=set)
    both_on_device: list[tuple[Place, Origins, Origins]] = field(default_factory=list)
    #: Whether it compared arrays of which neither is known to come from the device.
    lost_track: bool = False
    checks: bool = False
    #: Whether a check was given values, or a truth value that may stand for some.
    asserts_values: bool = False
    asserts_truth: bool = False
    reads_values: bool = False
    #: The first call of an operator on the device, and whether any value came back from there.
    first_call: tuple[Place, str] | None = None
    reads_device: bool = False


class Audit(Listener):
    def __init__(self, settings: Settings, *, on_hardware: bool) -> None:
        self._settings, self._on_hardware = settings, on_hardware
        self._provenance, self._record = Provenance(), _Record()
        self._backward_passes: list[tuple[JudgedCall, Tensor, dict[str, Tensor]]] = []
        blanks.watch_numpy()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with listening(self):
            yield

    def run(self, op: str, args: Arguments, run: Callable[[Arguments], Any]) -> Any:
        """Make one call of an operator on the device, and judge it."""
        if self._on_hardware and torch.is_autocast_enabled("npu"):  # it computes in another dtype than it is given
            return run(args)
        try:
            judged = JudgedCall(op, args, self._current_settings(), places.here())
        except CaseError:
            return run(args)
        result = run_tapped(run, args, partial(self._queue_backward, judged))
        self._record.wrong += filter(None, [judged.forward(result)])
        self._record.first_call = self._record.first_call or (judged.place, op)
        self._inspect_inputs(judged)
        return result

    def _current_settings(self) -> Settings:
        """HF32 is on by default, and is the test's own choice."""
        if self._on_hardware and import_module("torch_npu").npu.conv.allow_hf32:
            return replace(self._settings, allow=self._settings.allow | Allowances.parse([TF32]))
        return self._settings

    def _queue_backward(self, judged: JudgedCall, incoming: Tensor, gradients: dict[str, Tensor]) -> None:
        self._backward_passes.append((judged, incoming, gradients))

    def _judge_backward_passes(self) -> None:
        """Once autograd has finished, so that the reference does not run inside it."""
        while self._backward_passes:
            judged, incoming, gradients = self._backward_passes.pop(0)
            self._record.wrong += filter(None, [judged.backward(incoming, gradients)])
            if not self._is_uninitialised(judged, "incoming gradient", incoming) and not _is_constant(incoming):
                self._record.varied.add(judged.call.op)

    def _inspect_inputs(self, judged: JudgedCall) -> None:
        op, (name, values) = judged.call.op, next(iter(judged.inputs.items()))
        if any(self._is_uninitialised(judged, *each) for each in judged.inputs.items()) or values.numel() < 2:
            return
        if not _is_constant(values):
            self._record.varied.add(op)
            return
        message = f"every element of {op}'s {name} is {values.flatten()[0].item():g}"
        message += ", so a kernel that reads the wrong elements passes"
        self._record.constant.setdefault(op, Finding(judged.place, "constant input", message))

    def _is_uninitialised(self, judged: JudgedCall, name: str, values: Tensor) -> bool:
        if made := blanks.made_at(values):
            message = f"{judged.call.op}'s {name} is memory from empty() at {made} that was never written"
            self._record.weak_inputs.append(Finding(judged.place, "uninitialised input", message))
        return made is not None

    def saw(self, name: str, operands: list[Tensor], result: Any, *, ours: bool) -> Any:
        """Hear of any torch call, and return its result."""
        self._judge_backward_passes()
        if name in _READS or (isinstance(result, Tensor) and not is_on_npu(result)):
            self._record.reads_device |= any(map(is_on_npu, operands))
        if self._provenance.resting:
            return result
        self._record.reads_values |= name in _READS
        if len(operands) == 2:
            is_difference = name in _DIFFERENCES and not any(map(is_on_npu, operands))
            if name in _COMPARISONS or (is_difference and all(map(origins_of, operands))):
                self._compare_origins(*operands)
                return result
        return self._provenance.follow(name, operands, result, ours=ours)

    def inside(self, within: bool) -> None:
        self._provenance.resting = within

    def statement(self) -> None:
        self._record.checks = self._record.asserts_truth = True

    def predicate(self, name: str, arguments: list[Any]) -> None:
        self._record.reads_values = True
        if len(arguments) > 1:
            self._compare_origins(*arguments[:2])

    def assertion(self, name: str, arguments: list[Any]) -> None:
        record, subjects = self._record, arguments[:2]
        record.checks = True
        record.asserts_values |= "gradcheck" in name or any(map(_holds_values, subjects))
        record.asserts_truth |= any(isinstance(each, (int, list, np.generic)) for each in subjects)
        if len(subjects) == 2 and _ASSERTS_EQUALITY.match(name):
            self._compare(name, *subjects)
        elif name.startswith(("assertLess", "assertGreater")):
            self._provenance.vouched |= origins_of(subjects)

    def _compare(self, name: str, left: Any, right: Any) -> None:
        if isinstance(left, _ARRAYS) and left is right and not origins_of(left):
            self._weak_check("self-comparison", f"{name} compares a value with itself")
        elif not (_is_sequence(left) and _is_sequence(right)):
            self._compare_origins(left, right)
        else:
            if len(left) != len(right) and name == "assertRtolEqual":
                message = f"{name} is given {len(left)} and {len(right)} items, and ignores the extra ones"
                self._weak_check("unequal lengths", message)
            elif not left and name == "assertRtolEqual":
                self._weak_check("no comparison", f"{name} compares nothing: both sequences are empty")
            for pair in zip(left, right):
                self._compare(name, *pair)

    def _weak_check(self, kind: str, message: str) -> None:
        self._record.weak_checks.append(Finding(places.here(), kind, message))

    def _compare_origins(self, left: Any, right: Any) -> None:
        ours, theirs = origins_of(left), origins_of(right)
        if not (ours and theirs):
            self._provenance.vouched |= ours | theirs
            self._record.lost_track |= not (ours or theirs) and isinstance(left, _ARRAYS) and left is not right
        elif not (ours < theirs or theirs < ours):  # a result against its own input is a round trip
            self._record.both_on_device.append((places.here(), ours, theirs))

    def take_findings(self, test: Any, *, passed: bool) -> list[Finding]:
        """At the end of a test: one finding of each kind for each line."""
        self._judge_backward_passes()
        record, self._record = self._record, _Record()
        findings = record.wrong + (self._weaknesses(record, test) if passed else [])
        firsts = {(each.place, each.kind): each for each in reversed(findings)}
        return [each for each in dict.fromkeys(findings) if firsts[each.place, each.kind] == each]

    def _weaknesses(self, record: _Record, test: Any) -> list[Finding]:
        findings = list(record.weak_checks)
        if record.asserts_values or (record.asserts_truth and record.reads_values):
            findings += record.weak_inputs
            findings += [finding for op, finding in record.constant.items() if op not in record.varied]
        vouched = self._provenance.vouched
        for place, left, right in [] if record.lost_track else record.both_on_device:
            if vouched.isdisjoint((max(left), max(right))) and (left != right or max(left) in self._provenance.ours):
                message = "the device is compared with itself: both sides are its results, so a shared fault passes"
                findings.append(Finding(place, "self-comparison", message))
        if record.first_call and record.asserts_values and not (record.reads_device or findings):
            place, op = record.first_call
            message = f"the test compares nothing from the device: the result of {op} is never read"
            findings.append(Finding(place, "no comparison", message))
        if not record.checks and (code := getattr(inspect.unwrap(test), "__code__", None)):
            place = places.place_at(code.co_filename, code.co_firstlineno)
            findings.append(Finding(place, "no comparison", "the test compares nothing: no assertion ran"))
        return findings


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _holds_values(value: Any) -> bool:
    """As opposed to a shape, a dtype or a device."""
    return any(map(_holds_values, value)) if _is_sequence(value) else isinstance(value, (*_ARRAYS, float, np.floating))


def _is_constant(values: Tensor) -> bool:
    """A tensor full of NaN or of an infinity is there on purpose."""
    if values.numel() == 0:
        return False
    low, high = values.aminmax()
    return bool(low == high and low.isfinite())
