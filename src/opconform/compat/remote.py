"""The backend's side of a routed call. A backward pass runs its forward pass again."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

import torch
from torch import Tensor

from opconform.backends import clock
from opconform.backends.base import Backend, Fallback, Unsupported
from opconform.cases.model import GRADIENT, Call, Grad
from opconform.cases.vocabulary import NPU_FORMATS
from opconform.compat.model import RoutedCall, RoutedReply
from opconform.engine.kept import KeptResults, fetch_plain
from opconform.engine.referees import referee_for
from opconform.engine.settings import CheckSettings
from opconform.engine.threads import use_threads
from opconform.errors import describe_error
from opconform.results.model import INDICES, OUTPUT
from opconform.specs import get_spec, make_call, replace_call
from opconform.specs.cost import call_cost
from opconform.specs.resize import Resize
from opconform.tensors.raw import Extent, overlap, same_bits

#: The exceptions that tests expect of torch. Any other arrives as a RuntimeError.
_KINDS = (ValueError, TypeError, IndexError, AssertionError)
#: How many of the latest results stay alive.
HELD = 4


class _Malformed(Exception):
    pass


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
    except _Malformed as error:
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
        if twin := _twin(call):
            with suppress(NotImplementedError):
                backend.require(twin)
                return twin
        raise
    return call


def _twin(call: Call) -> Call | None:
    spec, args = get_spec(call.op), dict(call.args)
    if call.op == "npu_convolution":
        op = "conv3d" if len(args["weight"].shape) == 5 else "conv2d"
    elif call.op == "constant_pad_nd":
        op = "pad"
    elif call.op == "pad" and args.pop("mode") == "constant":
        op, args["value"] = "constant_pad_nd", 0 if args["value"] is None else args["value"]
    elif isinstance(spec, Resize) and call.op != "interpolate":
        op, args = "interpolate", spec.as_interpolate(args)
    else:
        return None
    return make_call(op, args, grad=call.grad)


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
    gradient = tensors.pop(GRADIENT, None)
    leaves = [tensors[name].requires_grad_() for name in request.wrt]
    returned = backend.run(call, {**call.args, **tensors})
    with_indices = bool(call.args.get("return_indices"))
    results = list(returned) if with_indices and isinstance(returned, (tuple, list)) else [returned]
    if len(results) != 1 + with_indices or not all(isinstance(result, Tensor) for result in results):
        wanted = "a tensor and its indices" if with_indices else "a tensor"
        raise _Malformed(f"the kernel returned {type(returned).__name__}, not {wanted}")
    inputs = {name: Extent.of(each) for name, each in placed.items()}
    if any(overlap(Extent.of(results[0]), each) for each in inputs.values()):
        referee = referee_for(call.op)
        referee.prepare(call, 0, settings, large=False)
        if not referee.returns_a_view():
            raise _Malformed("the output shares memory with an input, where torch returns a copy")
    if leaves:
        if not results[0].requires_grad:
            raise Unsupported(f"its {call.op} has no backward pass")
        results = list(torch.autograd.grad(results[0], leaves, gradient, materialize_grads=True))
    backend.synchronize()
    for name, buffer in buffers.items():
        if not same_bits(backend.fetch(placed[name]), buffer):
            raise _Malformed(f"the kernel changed its {name}")
    kept = _kept_results(backend)
    if damage := kept.damage(results):
        _kept_results.cache_clear()
        raise _Malformed(damage.reason)
    copies = [fetch_plain(backend, result).clone(memory_format=torch.contiguous_format) for result in results]
    for name, result, values in zip(request.wrt or (OUTPUT, INDICES), results, copies):
        if not call_cost(call).large:
            kept.keep("an earlier call", name, result, values, inputs.values())
    return copies
