"""Checks one case on one backend. The kernel runs in this process; its inputs and its verdict come from a referee."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from opconform.backends import clock
from opconform.backends.base import Backend, Fallback
from opconform.cases.model import Call, Case, TensorSpec
from opconform.cases.names import INDICES, result_label
from opconform.declaration.cost import call_cost, case_cost
from opconform.declaration.registry import get_operator
from opconform.engine import dirt, kernel_run
from opconform.engine.forms import Forms, check_form, forms_of
from opconform.engine.kept import KeptResults, fetch_plain
from opconform.engine.kernel_run import NO_SECOND_DERIVATIVE, Derivatives
from opconform.engine.memory_format import Formats, in_doubt, judged_formats, odd_format
from opconform.engine.placed import Placed
from opconform.engine.referee import Referee, Referees, Rejection, host_tensors
from opconform.engine.referee_process import RefereeLost
from opconform.engine.refusals import is_out_of_memory, judge_refusal, refuses_dtypes
from opconform.engine.settings import CheckSettings
from opconform.engine.verdict import Stop, raised, wrong
from opconform.errors import CaseError, describe_error
from opconform.numerics.evaluation import Tensors
from opconform.results.metrics import Metrics
from opconform.results.model import Result, Status, Symptom
from opconform.tensors.buffers import HostTensor
from opconform.tensors.raw import Extent, overlap, same_bits

__all__ = ["CaseCheck", "check_case", "host_tensors"]

#: A call that is more work than this runs once, unless its line says repeat(...).
REPEATED_WORK = 400_000
#: Without --check-strides, an odd memory format is noted only for a call that is at most this much work.
NOTED_WORK = 120_000
#: With this many times a case's tensors free on the device, running out of memory is the kernel's fault.
AMPLE = 1000


def check_case(case: Case, backend: Backend, settings: CheckSettings, referees: Referees | None = None) -> Result:
    """With no `referees` the reference runs in this process, which is sound only for a backend of our own."""
    return CaseCheck(case, backend, settings, referees or (lambda op: Referee())).run()


class _Run(NamedTuple):
    """What one run of the kernel gave."""

    #: On the CPU.
    results: Tensors
    #: Why some derivatives are missing.
    missing: Result | None
    #: The second derivatives that the kernel may not have been meant to give.
    unsure: tuple[str, ...]
    #: A result that is a view of an input, and that input.
    viewed: tuple[str, str] | None
    #: The memory formats that may differ from torch's.
    formats: Formats


class CaseCheck:
    def __init__(self, case: Case, backend: Backend, settings: CheckSettings, referees: Referees) -> None:
        self.case, self.backend, self._referees = case, backend, referees
        self.settings = (
            replace(settings, allow=settings.allow | backend.declared) if backend.declared.entries else settings
        )
        #: After `run`: whether the process should not go on, whether it should be tested first, and whether the
        #: device ran out of memory.
        self.spent = self.troubled = self.out_of_memory = False
        #: For a failure that came after the backend declined an earlier call: the result, if that spoilt the process.
        self.if_spoilt: Result | None = None
        self._position = self._attempt = 0
        self._seconds: dict[int, float] = {}
        self._formats: dict[str, str] = {}
        #: The inputs of the call under way, and those of earlier calls.
        self._inputs: dict[str, Placed] = {}
        self._earlier_inputs: dict[tuple[str, TensorSpec], Placed] = {}
        self._kept = KeptResults(backend)
        self._odd_format: str | None = None
        self._metrics: dict[str, Metrics] | None = None

    def run(self) -> Result:
        closeness, outcome, at = 0.0, Result(Status.PASS), 0
        for position, call in enumerate(self.case.calls):
            self._position, self._attempt, self._inputs, self._metrics = position, 0, {}, None
            referee = self._referees(call.op)
            was_declined = self.troubled and outcome.status is Status.UNSUPPORTED
            try:
                verdict = self._check_call(call, referee)
            except Stop as stop:
                verdict = stop.verdict
            except CaseError as error:
                verdict = Result(Status.INVALID, str(error))
            except RefereeLost as lost:
                verdict, self.spent = Result(Status.INVALID, f"the CPU reference cannot run this case: {lost}"), True
            closeness = max(closeness, verdict.closeness or 0)
            if verdict.status.fails and was_declined:
                self.if_spoilt = self._result(outcome, at, closeness)
            if verdict.status is not Status.PASS:
                outcome, at = verdict, position
                if verdict.status not in (Status.UNDECIDED, Status.UNSUPPORTED):  # after those, a later call may fail
                    break
        self.troubled |= outcome.status.fails
        return self._result(outcome, at, closeness)

    def _result(self, verdict: Result, position: int, closeness: float) -> Result:
        calls = len(self.case.calls)
        details: dict[str, Any] = {"formats": self._formats or None, "metrics": self._metrics}
        if self._seconds:
            details["device_seconds"] = round(sum(self._seconds.values()), 6)
        if verdict.status is Status.PASS:
            return verdict.about(self.case, closeness=round(closeness, 3), odd_format=self._odd_format, **details)
        reason = verdict.reason
        if verdict.status.fails and self._attempt and not self.out_of_memory:
            cause = "" if verdict.symptom is Symptom.OVERWRITTEN else ": it depends on luck or on earlier runs"
            reason = f"{reason}, on run {self._attempt + 1} of the same call{cause}"
            details["attempt"] = self._attempt + 1
        if calls > 1 and verdict.status is not Status.UNDECIDED:
            reason = f"call {position + 1} of {calls}: {reason}"
            details["call"] = position + 1 if position else None
        return verdict.about(self.case, reason=reason, **details)

    def _check_call(self, call: Call, referee: Referee) -> Result:
        try:
            kernel_run.require(self.backend, call)
        except Exception as error:
            if call.output_shape is not None or call.rejects:  # otherwise the case itself is probably at fault
                return self._verdict_on(error)
        cost = call_cost(call)
        buffers, shapes, rejection = referee.prepare(call, self._position, self.settings, cost.large)
        hosts = {name: HostTensor.over(spec, buffers[name]) for name, spec in call.all_tensors.items()}
        if rejection is not None:
            return self._check_rejection(call, hosts, rejection)
        forms = forms_of(call, shapes)
        runs = max(call.repeat, self.settings.repeat if cost.work <= REPEATED_WORK else 1)
        verdict, judged, odd_indices = Result(Status.PASS), None, None
        for attempt in range(runs):
            self._attempt = attempt
            more = attempt + 1 < runs or self._position + 1 < len(self.case.calls)
            try:
                run = self._run(call, hosts, forms, large=cost.large, keep=more)
            except Stop as stop:
                if cost.large and stop.verdict.status is Status.ERROR:
                    referee.check_cpu_accepts()
                raise
            results = run.results
            if INDICES in results and (odd_indices := check_form(forms, INDICES, results[INDICES])):
                results = _with_usable_indices(results, forms)
            if judged is None or not all(
                name in judged and same_bits(got, judged[name]) for name, got in results.items()
            ):
                latest, judged = referee.verdict(results), results
                self._metrics = latest.metrics
                if latest.status.fails:
                    is_unmeant = {latest.tensor, *(latest.also or ())} <= set(run.unsure)
                    return Result(Status.UNSUPPORTED, NO_SECOND_DERIVATIVE) if is_unmeant else latest
                verdict = verdict if verdict.status is Status.UNDECIDED else latest
            if run.viewed and not referee.returns_a_view():
                result, argument = run.viewed
                reason = f"the {result_label(result)} shares memory with the {argument}, where torch returns a copy"
                return wrong(Symptom.ALIASED, reason, argument)
        self._attempt = 0
        is_worth_asking = self.settings.check_strides or cost.work <= NOTED_WORK
        if run.formats and is_worth_asking and verdict.status is Status.PASS:
            odd = odd_format(run.formats, referee.memory_formats())
            if odd and self.settings.check_strides:
                return odd
            self._odd_format = odd.reason if odd else self._odd_format
        return odd_indices or run.missing or verdict

    def _place(self, call: Call, hosts: dict[str, HostTensor], large: bool) -> None:
        """Before a call's first run, every tensor. Before a later one, those that the kernel has written."""
        written = call.written
        for name, host in hosts.items():
            if name in self._inputs and name not in written:
                continue
            is_shared = name not in written and len(self.case.calls) > 1
            earlier = self._earlier_inputs.get((name, host.spec)) if is_shared else None
            self._inputs[name] = each = Placed(self.backend, host, large=large, written=name in written, reuse=earlier)
            if each.format is not None:
                self._formats[name] = each.format
            if is_shared and self._position + 1 < len(self.case.calls):
                self._earlier_inputs[name, host.spec] = each

    def _run(self, call: Call, hosts: dict[str, HostTensor], forms: Forms, *, large: bool, keep: bool) -> _Run:
        """`keep` says that another run follows, which must leave this one's results alone."""
        backend = self.backend
        clock.start(0 if self._attempt else backend.compile_seconds(call))
        try:
            with backend.running(call):
                self._place(call, hosts, large)
                live, derivatives = self._forward_and_backward(call, forms, large)
                viewed = self._viewed(call, live)
                live |= derivatives.found
                for name, each in self._inputs.items():
                    if damage := each.damage(name):
                        raise Stop(damage)
                if damage := self._kept.damage(live.values()):
                    raise Stop(damage)
                results = {name: fetch_plain(backend, tensor) for name, tensor in live.items()}
                if keep:
                    results = {name: values.clone() for name, values in results.items()}
                    self._keep(live, results, large)
                formats = in_doubt(call, judged_formats(call, live))
        except Stop:
            raise
        except Exception as error:
            raise Stop(self._raised(error, call)) from None
        finally:
            clock.stop()
        return _Run(results, self._missing(call, derivatives), derivatives.unsure, viewed, formats)

    def _viewed(self, call: Call, results: Tensors) -> tuple[str, str] | None:
        for result, tensor in results.items():
            extent = Extent.of(tensor)
            for name, each in self._inputs.items():
                if name != call.results[result].written_to and overlap(extent, each.extent):
                    return result, name
        return None

    def _missing(self, call: Call, derivatives: Derivatives) -> Result | None:
        if (error := derivatives.missing) is None:
            return None
        verdict = self._verdict_on(error) if error.__traceback__ is None else self._raised(error, call)
        return replace(verdict, lacks_backward=not derivatives.found)

    def _keep(self, live: Tensors, values: Tensors, large: bool) -> None:
        if large:  # memory allows no more than one run's
            self._kept = KeptResults(self.backend)
        source = f"call {self._position + 1}" if len(self.case.calls) > 1 else f"run {self._attempt + 1}"
        inputs = [each.extent for each in self._inputs.values()]
        for name, tensor in live.items():
            self._kept.keep(source, name, tensor, values[name], inputs)

    def _forward_and_backward(self, call: Call, forms: Forms, large: bool) -> tuple[Tensors, Derivatives]:
        backend, tensors = self.backend, {name: each.tensor for name, each in self._inputs.items()}
        leaves = kernel_run.tracked(call, tensors)
        try:
            if not large:
                sizes = [each.dtype.itemsize * math.prod(each.shape) for each in forms.values()]
                dirt.dirty(backend, sizes, self._attempt)
            began = time.perf_counter() - clock.untimed_seconds
            with torch.set_grad_enabled(bool(leaves)):  # a forward call is inference, which has paths of its own
                results = kernel_run.named_results(call, kernel_run.forward(backend, call, tensors), tensors)
            for name, got in results.items():
                if name != INDICES and (failure := check_form(forms, name, got)):
                    raise Stop(failure)
            derivatives = kernel_run.backward(call, results, tensors, leaves) if leaves else Derivatives({})
            backend.synchronize()
            seconds = time.perf_counter() - clock.untimed_seconds - began
        finally:
            dirt.clean()
        self._seconds[self._position] = min(seconds, self._seconds.get(self._position, seconds))
        return results, derivatives

    def _check_rejection(self, call: Call, hosts: dict[str, HostTensor], cpu: Rejection) -> Result:
        backend, called = self.backend, False
        clock.start(backend.compile_seconds(call))
        try:
            with backend.running(call):
                self._place(call, hosts, large=False)
                called = True
                kernel_run.forward(backend, call, {name: each.tensor for name, each in self._inputs.items()})
                backend.synchronize()
        except Exception as error:
            verdict = self._raised(error, call)
            refused = verdict.status is Status.ERROR or type(error).__name__ == cpu.kind
            self.out_of_memory &= not called  # an absurd size may be refused in this way
            return judge_refusal(error, cpu) if called and refused else verdict
        finally:
            clock.stop()
        return wrong(Symptom.ACCEPTED, f"it did not raise, as the CPU does ({cpu.text})")

    def _raised(self, error: Exception, call: Call) -> Result:
        """The backend raised while it was at work."""
        self.troubled = True
        self.out_of_memory = is_out_of_memory(error) and not self._has_ample_room()
        verdict = self._verdict_on(error)
        is_error = verdict.status is Status.ERROR and not call.rejects
        if is_error and (dtypes := get_operator(call.op).optional_dtypes(call)) and refuses_dtypes(error):
            return Result(Status.UNSUPPORTED, f"it does not take {dtypes} ({verdict.synopsis[:200]})")
        return verdict

    def _has_ample_room(self) -> bool:
        """Then it is the kernel that asks for an absurd amount, and not the case."""
        try:
            return (self.backend.free_memory() or 0) > AMPLE * max(case_cost(self.case).tensor_bytes, 2**20)
        except Exception:
            return False

    def _verdict_on(self, error: Exception) -> Result:
        if isinstance(error, Fallback):
            self.spent = error.once
            return Result(Status.FALLBACK, str(error))
        if isinstance(error, NotImplementedError):
            message = describe_error(error).partition(": ")[2][:300]
            return Result(Status.UNSUPPORTED, message or "the kernel raised NotImplementedError")
        return raised(error)


def _with_usable_indices(results: Tensors, forms: Forms) -> Tensors:
    """Indices of another dtype or shape are a failure, but must not keep the other results from being judged."""
    others, indices = {name: each for name, each in results.items() if name != INDICES}, results[INDICES]
    if indices.shape != forms[INDICES].shape or indices.dtype != torch.int32:
        return others
    return {**results, INDICES: indices.long()}
