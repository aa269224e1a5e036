"""Checks one case on one backend, in this process."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opconform.backends import clock
from opconform.backends.base import Backend, Fallback, Unsupported
from opconform.cases.model import GRADIENT, Call, Case, TensorSpec
from opconform.engine import dirt
from opconform.engine.judge import Judge, Results, refusal
from opconform.engine.placed import Placed
from opconform.engine.settings import Settings
from opconform.engine.verdict import Stop, Verdict, wrong
from opconform.errors import CaseError, describe_error
from opconform.ops.base import INDICES, OUTPUT, Operands
from opconform.ops.registry import OPS
from opconform.results.model import Result, Status, Symptom, result_label
from opconform.specs.cost import call_cost
from opconform.tensors.buffers import HostTensor, make_tensor, same_bits
from opconform.tensors.values import is_finite, is_spread, tensor_seed

#: A call that is more work than this runs once, unless its line says repeat(...).
REPEATED_WORK = 400_000

Prepared = tuple[dict[str, HostTensor], Judge]


def check_case(case: Case, backend: Backend, settings: Settings) -> Result:
    return CaseCheck(case, backend, settings).run()


def host_tensors(call: Call, seed: int, position: int) -> dict[str, HostTensor]:
    return {name: make_tensor(spec, tensor_seed(seed, position, name, spec)) for name, spec in call.all_tensors.items()}


def operands_of(call: Call, hosts: dict[str, HostTensor]) -> Operands:
    args = {**call.args, **{name: hosts[name].values for name in call.tensors}}
    gradient = hosts[GRADIENT].values if GRADIENT in hosts else None
    specs = [host.spec for host in hosts.values()]
    wrt = call.differentiated if gradient is not None else ()
    return Operands(args, gradient, wrt, all(map(is_finite, specs)), all(map(is_spread, specs)))


class CaseCheck:
    """After `run`, `verdict` holds the tensors behind a failure, and `spent` says that the process should not go on."""

    def __init__(
        self, case: Case, backend: Backend, settings: Settings, shared: dict[int, Prepared] | None = None
    ) -> None:
        """Checks of one case on several backends may have the same `shared`, to make inputs and reference once."""
        self._shared = shared
        self.case, self.backend = case, backend
        self.settings = (
            replace(settings, allow=settings.allow | backend.declared) if backend.declared.entries else settings
        )
        self.verdict = Verdict()
        self.spent = False
        self._position = self._attempt = 0
        self._seconds: dict[int, float] = {}
        self._formats: dict[str, str] = {}
        self._placed: dict[tuple[str, TensorSpec], Placed] = {}
        #: Earlier calls' results, still on the device, with copies of their values.
        self._kept: list[tuple[int, str, Tensor, Tensor]] = []

    def run(self) -> Result:
        closeness = 0.0
        for position, call in enumerate(self.case.calls):
            self._position = position
            try:
                verdict = self._check_call(call)
            except Stop as stop:
                verdict = stop.verdict
            except CaseError as error:
                verdict = Verdict(Status.INVALID, str(error))
            closeness = max(closeness, verdict.closeness or 0)
            if verdict.status is not Status.PASS:
                self.verdict = verdict
                if verdict.status is not Status.UNDECIDED:
                    break
        return self._result(closeness)

    def _result(self, closeness: float) -> Result:
        verdict, calls = self.verdict, len(self.case.calls)
        details: dict[str, Any] = {"formats": self._formats or None}
        if self._seconds:
            details["device_seconds"] = round(sum(self._seconds.values()), 6)
        if verdict.status is Status.PASS:
            return Result.of(self.case, verdict.status, closeness=round(closeness, 3), **details)
        reason = verdict.reason
        if verdict.status.fails and self._attempt:
            reason = f"{reason}, on run {self._attempt + 1} of the same call: it depends on luck or on earlier runs"
            details["attempt"] = self._attempt + 1
        if calls > 1 and verdict.status is not Status.UNDECIDED:
            reason = f"call {self._position + 1} of {calls}: {reason}"
            details["call"] = self._position + 1 if self._position else None
        details.update({name: getattr(verdict, name) for name in ("symptom", "tensor", "worst", "wrong", "elements")})
        return Result.of(self.case, verdict.status, reason, **details)

    def _check_call(self, call: Call) -> Verdict:
        self._attempt = 0
        try:
            self.backend.require(call)
        except Exception as error:
            if call.output_shape is not None or call.rejects:  # otherwise the case itself is probably at fault
                return self._raised(error)
        cost = call_cost(call)
        hosts, judge = self._prepare(call, cost.large)
        operands = judge.operands
        large, runs = cost.large, max(call.repeat, self.settings.repeat if cost.work <= REPEATED_WORK else 1)
        if call.rejects:
            return self._check_rejection(call, hosts, operands)
        judge.prepare()
        verdict, placed, first = Verdict(), None, None
        for attempt in range(runs):
            self._attempt = attempt
            try:
                placed, results, no_backward = self._run(call, hosts, placed, judge, large)
            except Stop as stop:
                if large and stop.verdict.status is Status.ERROR:
                    _check_cpu_accepts(call, operands)
                raise
            if first is None or not all(_same(got, first.get(name)) for name, got in results.items()):
                verdict, first = judge.verdict(results), results
            if verdict.status.fails:
                return verdict
            if no_backward:
                return no_backward
        return verdict

    def _prepare(self, call: Call, large: bool) -> Prepared:
        if self._shared is not None and self._position in self._shared:
            return self._shared[self._position]
        hosts = host_tensors(call, self.settings.seed, self._position)
        in_blocks = large and call.output_shape is not None
        prepared = hosts, Judge(OPS[call.op], operands_of(call, hosts), self.settings, in_blocks=in_blocks)
        if self._shared is not None:
            self._shared[self._position] = prepared
        return prepared

    def _place(self, hosts: dict[str, HostTensor], large: bool) -> dict[str, Placed]:
        placed = {}
        for name, host in hosts.items():
            earlier = self._placed.get((name, host.spec)) if self._placed else None
            placed[name] = each = Placed(self.backend, host, large=large, reuse=earlier)
            if each.format is not None:
                self._formats[name] = each.format
            if self._position + 1 < len(self.case.calls):
                self._placed[name, host.spec] = each
        return placed

    def _run(
        self, call: Call, hosts: dict[str, HostTensor], placed: dict[str, Placed] | None, judge: Judge, large: bool
    ) -> tuple[dict[str, Placed], Results, Verdict | None]:
        """One run of the kernel: its inputs, its results on the CPU, and why its backward pass is missing."""
        backend = self.backend
        clock.start()
        try:
            with backend.running(call):
                placed = placed or self._place(hosts, large)
                live, no_backward = self._forward_and_backward(call, placed, judge, large)
                for name, each in placed.items() if self._attempt == 0 else ():
                    if damage := each.damage(name):
                        raise Stop(damage)
                results = {name: _plain(backend.fetch(tensor)) for name, tensor in live.items()}
                if len(self.case.calls) > 1:
                    self._check_earlier_results(live, results, placed)
        except Stop:
            raise
        except Exception as error:
            raise Stop(self._raised(error)) from None
        finally:
            clock.stop()
        return placed, results, no_backward

    def _forward_and_backward(
        self, call: Call, placed: dict[str, Placed], judge: Judge, large: bool
    ) -> tuple[Results, Verdict | None]:
        backend, no_backward = self.backend, None
        arguments = {**call.args, **{name: placed[name].tensor for name in call.tensors}}
        leaves = {name: arguments[name].requires_grad_() for name in judge.operands.wrt}
        try:
            if not large:
                size = judge.operands.input.element_size()
                sizes = [size * math.prod(judge.output_shape), *(size * leaf.numel() for leaf in leaves.values())]
                dirt.dirty(backend, sizes, self._attempt)
            began = time.perf_counter() - clock.untimed_seconds
            with torch.enable_grad():
                live = _named(backend.run(call, arguments), call, judge)
            if leaves:
                try:
                    live.update(_gradients(live[OUTPUT], leaves, placed[GRADIENT].tensor))
                except NotImplementedError as error:
                    no_backward = self._raised(error)
            backend.synchronize()
            seconds = time.perf_counter() - clock.untimed_seconds - began
        finally:
            dirt.clean()
        self._seconds[self._position] = min(seconds, self._seconds.get(self._position, seconds))
        return live, no_backward

    def _check_earlier_results(self, live: Results, results: Results, placed: dict[str, Placed]) -> None:
        """A kernel that hands out the same buffer twice spoils what it returned before."""
        for position, name, tensor, values in self._kept:
            if position < self._position and not _same(_plain(self.backend.fetch(tensor)), values):
                reason = f"it overwrote the {result_label(name)} of call {position + 1}"
                raise Stop(wrong(Symptom.OVERWRITTEN, reason, name))
        self._kept = [entry for entry in self._kept if entry[0] < self._position]
        for name, tensor in live.items():
            if not any(each.may_share_memory(tensor) for each in placed.values()):
                self._kept.append((self._position, name, tensor, results[name].clone()))

    def _check_rejection(self, call: Call, hosts: dict[str, HostTensor], operands: Operands) -> Verdict:
        try:
            _try_on_cpu(call, operands)
        except Exception as error:
            refused = error
        else:
            return Verdict(Status.INVALID, "the CPU accepts this call; remove the rejects(...) around it")
        backend, called = self.backend, False
        clock.start()
        try:
            with backend.running(call):
                placed = self._place(hosts, large=False)
                called = True
                backend.run(call, {**call.args, **{name: each.tensor for name, each in placed.items()}})
                backend.synchronize()
        except Exception as error:
            verdict = self._raised(error)
            as_the_cpu = type(error) is type(refused) is NotImplementedError
            return Verdict() if called and (verdict.status is Status.ERROR or as_the_cpu) else verdict
        finally:
            clock.stop()
        return wrong(Symptom.ACCEPTED, f"it did not raise, as the CPU does ({describe_error(refused, 300)})")

    def _raised(self, error: Exception) -> Verdict:
        text = describe_error(error)
        if isinstance(error, Fallback):
            self.spent = error.once
            return Verdict(Status.FALLBACK, str(error))
        if isinstance(error, NotImplementedError):
            return Verdict(Status.UNSUPPORTED, text.partition(": ")[2][:300] or "the kernel raised NotImplementedError")
        return Verdict(Status.ERROR, text)


def _try_on_cpu(call: Call, operands: Operands) -> None:
    """On contiguous tensors: torch's kernels for other layouts refuse some valid calls."""
    OPS[call.op].reference({**call.args, **{name: each.contiguous() for name, each in operands.tensors.items()}})


def _check_cpu_accepts(call: Call, operands: Operands) -> None:
    """A large case meets the reference only after the kernel, and the kernel must not be blamed for a bad case."""
    try:
        _try_on_cpu(call, operands)
    except NotImplementedError:
        return
    except Exception as error:
        if (verdict := refusal(error)).status is Status.INVALID:
            raise Stop(verdict) from None


def _named(returned: Any, call: Call, judge: Judge) -> Results:
    names = (OUTPUT, INDICES) if call.args.get("return_indices") else (OUTPUT,)
    values = returned if len(names) > 1 and isinstance(returned, (tuple, list)) else (returned,)
    if len(values) != len(names) or not all(isinstance(value, Tensor) for value in values):
        wanted = "a tensor" if len(names) == 1 else "a tensor and its indices"
        raise Stop(wrong(Symptom.TYPE, f"the kernel returned {type(returned).__name__}, not {wanted}", OUTPUT))
    for name, value in zip(names, values):
        if value.is_meta or value.is_nested or value.layout != torch.strided:
            raise Stop(wrong(Symptom.TYPE, f"the {name} is not a dense tensor with values", name))
        if failure := judge.check_form(name, value):
            raise Stop(failure)
    return dict(zip(names, values))


def _gradients(output: Tensor, leaves: dict[str, Tensor], incoming: Tensor) -> Results:
    if not output.requires_grad:
        raise Unsupported("no backward pass: the output is right, but autograd does not track it")
    gradients = torch.autograd.grad(output, list(leaves.values()), incoming, allow_unused=True)
    return {
        name: torch.zeros_like(leaf) if got is None else got for (name, leaf), got in zip(leaves.items(), gradients)
    }


def _plain(tensor: Tensor) -> Tensor:
    return tensor if type(tensor) is Tensor and not tensor.is_neg() else tensor.as_subclass(Tensor).resolve_neg()


def _same(got: Tensor, before: Tensor | None) -> bool:
    return before is not None and got.shape == before.shape and same_bits(got, before)
