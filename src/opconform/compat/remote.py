"""The backend's side of a routed call. A backward pass runs its forward pass again."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from opconform.backends import clock
from opconform.backends.base import Backend, Fallback, Unsupported
from opconform.cases.model import Call, Grad
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.compat.model import RoutedCall, RoutedReply
from opconform.declaration.calls import make_call, replace_call
from opconform.declaration.cost import call_cost
from opconform.declaration.registry import get_operator
from opconform.engine import kernel_run
from opconform.engine.kept import KeptResults, fetch_plain
from opconform.engine.referees import referee_for
from opconform.engine.settings import CheckSettings
from opconform.engine.threads import use_threads
from opconform.engine.verdict import Stop, wrong
from opconform.errors import describe_error
from opconform.results.model import Symptom
from opconform.tensors.raw import Extent, overlap, same_bits

#: The exceptions that tests expect of torch. Any other arrives as a RuntimeError.
_KINDS = (ValueError, TypeError, IndexError, AssertionError)
#: How many of the latest results stay alive.
HELD = 4


def serve(backend: Backend, settings: CheckSettings, request: RoutedCall) -> RoutedReply:
    buffers = torch.load(request.path, weights_only=True)
    use_threads(call_cost(request.call).large)
    clock.start()
    try:
        call = replace_call(request.call, grad=Grad(wrt=request.wrt)) if request.wrt else request.call
        call = _supported(backend, call)
        with backend.running(call):
            results = _run(backend, settings, call, request, buffers)
    except (NotImplementedError, Fallback) as error:
        return RoutedReply("unsupported", str(error)[:300] or f"its {request.call.op} raised NotImplementedError")
    except Stop as error:
        return RoutedReply("wrong", str(error))
    except Exception as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        return RoutedReply("raised", str(error) if type(error) is kind else describe_error(error), kind.__name__)
    finally:
        clock.stop()
    torch.save(results, request.path)
    return RoutedReply("done")


def _supported(backend: Backend, call: Call) -> Call:
    """The call, under its other name if the backend lacks this one."""
    try:
        backend.require(call)
    except NotImplementedError:
        if equivalent := get_operator(call.op).equivalent(call.args):
            twin = make_call(*equivalent, grad=call.grad)
            with suppress(NotImplementedError):
                backend.require(twin)
                return twin
        raise
    return call


@cache
def _kept_results(backend: Backend) -> KeptResults:
    """The test gets copies, so only here can a buffer that is returned twice show."""
    return KeptResults(backend, HELD)


def _run(
    backend: Backend, settings: CheckSettings, call: Call, request: RoutedCall, buffers: dict[str, Tensor]
) -> list[Tensor]:
    placed = {name: backend.place(buffer) for name, buffer in buffers.items()}
    tensors = {name: placed[name].as_strided(*view).detach() for name, view in request.views.items()}
    for name, spec in call.tensors.items():
        if spec.layout in NPU_FORMATS:
            tensors[name], _ = backend.cast(tensors[name], spec.layout)
    leaves = kernel_run.tracked(call, tensors)
    results = kernel_run.named_results(call, kernel_run.forward(backend, call, tensors), tensors)
    inputs = [Extent.of(each) for each in placed.values()]
    if any(overlap(Extent.of(result), each) for result in results.values() for each in inputs):
        referee = referee_for(call.op)
        referee.prepare(call, 0, settings, large=False)
        if not referee.returns_a_view():
            raise Stop(wrong(Symptom.ALIASED, "the output shares memory with an input, where torch returns a copy"))
    if leaves:
        results, missing, _ = kernel_run.backward(call, results, tensors, leaves)
        if missing:
            raise Unsupported(f"its {call.op} has no backward pass")
    backend.synchronize()
    for name, buffer in buffers.items():
        if not same_bits(backend.fetch(placed[name]), buffer):
            raise Stop(wrong(Symptom.MUTATION, f"the kernel changed its {name}"))
    kept = _kept_results(backend)
    if damage := kept.damage(results.values()):
        _kept_results.cache_clear()
        raise Stop(damage)
    copies = [fetch_plain(backend, each).clone(memory_format=torch.contiguous_format) for each in results.values()]
    for (name, result), values in zip(results.items(), copies):
        if not call_cost(call).large:
            kept.keep("an earlier call", name, result, values, inputs)
    return copies
