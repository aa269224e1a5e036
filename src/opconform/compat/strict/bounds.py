"""Judges one call that a test made, forward and backward, by the bounds."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from opconform.backends import clock
from opconform.cases.model import Arguments, Call, Grad, tensors_among, with_tensors
from opconform.cases.names import GRADIENT
from opconform.compat.model import SourceLine, StrictFinding
from opconform.compat.values import tensors_in
from opconform.declaration.calls import replace_call
from opconform.declaration.cost import call_cost
from opconform.engine.judge import Judge
from opconform.engine.referee import Referee, operands_from
from opconform.engine.settings import CheckSettings
from opconform.engine.threads import use_threads
from opconform.engine.verdict import Stop
from opconform.engine.worker_process import HARNESS_SECONDS
from opconform.intercept import describe_call
from opconform.reports.text import describe_worst
from opconform.results.model import Result
from opconform.simulator.internals import unobserved

#: Sets a gradient apart from the input whose name it has.
_RESULT = "result "
#: Takes the incoming gradient and the resulting ones, on the CPU.
OnBackward = Callable[[Tensor, dict[str, Tensor]], None]


class JudgedCall:
    """Raises `CaseError` for a call that no case line can hold."""

    def __init__(self, op: str, args: Arguments, settings: CheckSettings, referee: Referee, place: SourceLine) -> None:
        self.call, self.place, self._settings, self._referee = describe_call(op, args), place, settings, referee
        #: Copies from before the call, since the test may change its tensors later.
        self.inputs = {name: _fetch(tensor) for name, tensor in tensors_among(args, Tensor).items()}

    def forward(self, result: Any) -> StrictFinding | None:
        return self._judge(dict(zip(self.call.results, map(_fetch, tensors_in(result)))), None)

    def backward(self, incoming: Tensor, gradients: dict[str, Tensor]) -> StrictFinding | None:
        return self._judge(gradients, incoming)

    def _judge(self, results: dict[str, Tensor], incoming: Tensor | None) -> StrictFinding | None:
        wrt = () if incoming is None else tuple(results)
        call = replace_call(self.call, grad=Grad(wrt=wrt)) if wrt else self.call
        tensors = {**self.inputs, **{_RESULT + name: each for name, each in results.items()}}
        if incoming is not None:
            tensors[GRADIENT] = incoming
        try:
            with _off_the_tests_clock():
                verdict = self._referee.run(f"{__name__}:judge_call", call, self._settings, tensors=tensors)
        except Stop:  # the CPU rejects the call, so there is no reference
            return None
        if not verdict.status.fails:
            return None
        worst = f"; worst {describe_worst(verdict.worst)}" if verdict.worst else ""
        return StrictFinding(self.place, str(verdict.status), f"{call}: {verdict.reason}{worst}")


def judge_call(_: Referee, call: Call, settings: CheckSettings, /, **tensors: Tensor) -> Result:
    """Runs where the referee lives."""
    results = {name.removeprefix(_RESULT): each for name, each in tensors.items() if name.startswith(_RESULT)}
    large = call_cost(call).large
    use_threads(large)
    return Judge(call, operands_from(call, tensors), settings, large=large).verdict(results)


@contextmanager
def _off_the_tests_clock() -> Iterator[None]:
    """Unlike `clock.untimed`, this keeps the time already used, so that a loop of calls still times out."""
    used = time.monotonic() - clock.cells[clock.STARTED]
    clock.cells[clock.STARTED] = time.monotonic() + HARNESS_SECONDS  # a slow reference is not the test's hang
    try:
        yield
    finally:
        clock.cells[clock.STARTED] = time.monotonic() - used


def run_tapped(run: Callable[[Arguments], Any], args: Arguments, on_backward: OnBackward) -> Any:
    """`run(args)`, with this call's share of each gradient reported, apart from what other uses add to it."""
    tensors = tensors_among(args, Tensor)
    names = [name for name, tensor in tensors.items() if tensor.requires_grad]
    if not names or not torch.is_grad_enabled():
        return run(args)
    incoming: list[Tensor | None] = []
    higher_order = False

    def report(gradients: tuple[Tensor | None, ...]) -> None:
        nonlocal higher_order
        gradient = incoming.pop() if incoming else None
        found = {name: _fetch(each) for name, each in zip(names, gradients) if each is not None}
        if gradient is not None and found and not higher_order:
            on_backward(_fetch(gradient), found)
        # A graph of the gradient sends terms of its own through the tap.
        higher_order = higher_order or torch.is_grad_enabled()

    result = run(with_tensors(args, dict(zip(names, _Tap.apply(report, *(tensors[name] for name in names))))))
    output = tensors_in(result)[0]
    if node := output.grad_fn:
        position = output.output_nr
        node.register_prehook(lambda gradients: incoming.append(gradients[position]))
    return result


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, report: Any, *tensors: Tensor) -> Any:
        ctx.report = report
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        with unobserved():
            ctx.report(gradients)
        return None, *gradients


def _fetch(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_neg()
