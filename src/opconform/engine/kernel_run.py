"""Runs a kernel once, forward and backward, and names what it gives. It judges only what needs no reference."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opconform.backends.base import Backend, Unsupported
from opconform.cases.model import Call
from opconform.cases.names import OUT, OUTPUT, direction_name, result_label, second_name
from opconform.engine.verdict import Stop, wrong
from opconform.errors import describe_error
from opconform.numerics.evaluation import Tensors
from opconform.operators.invoke import real_arguments
from opconform.results.model import Symptom

NO_BACKWARD = "no backward pass: the output is right, but autograd does not track it"
NO_SECOND_DERIVATIVE = "no second derivative: the gradients are right, but the backward pass cannot be differentiated"


class Derivatives(NamedTuple):
    found: Tensors
    #: Why some that the call asks for are missing.
    missing: Exception | None = None
    #: Second derivatives that are right only by luck if the backward pass was not written to be differentiated:
    #: autograd did not reach them, and they stand in `found` as zeros; or that pass uses values that it does not track.
    unsure: tuple[str, ...] = ()


def tracked(call: Call, tensors: Tensors) -> Tensors:
    """The leaves to differentiate by. Autograd lets no kernel write a leaf, so a written tensor is copied from one."""
    leaves = {}
    for name in call.differentiated if call.incoming else ():
        if name in call.written:
            leaves[name] = tensors[name].clone().requires_grad_()
            with torch.enable_grad():
                tensors[name] = tensors[name].detach().copy_(leaves[name])
        else:
            leaves[name] = tensors[name].requires_grad_()
    return leaves


def require(backend: Backend, call: Call) -> None:
    """Raises `Unsupported` if it is plain, before any tensor is made, that the backend cannot run the call."""
    backend.require(call)
    if OUT in call.written and not backend.takes_out(call):
        raise Unsupported(f"its {call.op} has no parameter out")


def forward(backend: Backend, call: Call, tensors: Tensors) -> Any:
    """What the kernel returns for the placed `tensors`."""
    return backend.run(call, real_arguments(call.args, {name: tensors[name] for name in call.tensors}))


def named_results(call: Call, returned: Any, tensors: Tensors) -> Tensors:
    """Raises `Stop` unless the kernel returned as many plain tensors as it should."""
    names = [name for name, each in call.results.items() if each.returned]
    values = returned if len(names) > 1 and isinstance(returned, (tuple, list)) else (returned,)
    if len(values) != len(names) or not all(isinstance(value, Tensor) for value in values):
        wanted = "a tensor" if len(names) == 1 else f"{len(names)} tensors ({', '.join(map(result_label, names))})"
        got = f"{len(values)} values" if len(values) > 1 else type(returned).__name__
        raise Stop(wrong(Symptom.TYPE, f"the kernel returned {got}, not {wanted}", OUTPUT))
    for name, value in zip(names, values):
        if value.is_meta or value.is_nested or value.layout != torch.strided:
            raise Stop(wrong(Symptom.TYPE, f"the {result_label(name)} is not a dense tensor with values", name))
    results = dict(zip(names, values))
    for target, name in call.written.items():
        if not _is_same_view(results.setdefault(name, tensors[target]), tensors[target]):
            reason = f"the kernel returned another tensor than {target}, which must hold the result"
            raise Stop(wrong(Symptom.DESTINATION, reason, target))
    return results


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    return first is second or (
        first.shape == second.shape and first.data_ptr() == second.data_ptr() and first.stride() == second.stride()
    )


def gradients(outputs: Tensors, incoming: Tensors, leaves: Tensors, *, create_graph: bool = False) -> Tensors:
    """`incoming` has the keys of `outputs`. A leaf that autograd does not reach gets zeros."""
    found = torch.autograd.grad(
        [outputs[name] for name in incoming],
        list(leaves.values()),
        list(incoming.values()),
        allow_unused=True,
        create_graph=create_graph,
    )
    return {
        name: torch.zeros_like(leaf) if got is None else _dense(got) for (name, leaf), got in zip(leaves.items(), found)
    }


def _dense(gradient: Tensor) -> Tensor:
    return gradient.to_dense() if gradient.is_sparse else gradient


def backward(call: Call, results: Tensors, tensors: Tensors, leaves: Tensors) -> Derivatives:
    """The derivatives that `call` asks for."""
    # One of several results need not depend on the leaves.
    incoming = {result: tensors[name] for result, name in call.incoming.items() if results[result].requires_grad}
    if not incoming:
        return Derivatives({}, Unsupported(NO_BACKWARD))
    try:
        if call.is_second_order:
            return _twice(call, results, incoming, tensors, leaves)
        return Derivatives(gradients(results, incoming, leaves))
    except NotImplementedError as error:
        return Derivatives({}, error)


def _twice(call: Call, results: Tensors, incoming: Tensors, tensors: Tensors, leaves: Tensors) -> Derivatives:
    """A backward pass that was not written to be differentiated may raise anything once it is tracked."""
    plain = torch.autograd.grad(
        [results[name] for name in incoming],
        list(leaves.values()),
        list(incoming.values()),
        retain_graph=True,
        materialize_grads=True,
    )
    first, forgets = dict(zip(leaves, map(_dense, plain))), _saves_untracked_values(results, tensors)
    incoming = {name: each.detach().requires_grad_() for name, each in incoming.items()}
    by = leaves | {call.incoming[name]: each for name, each in incoming.items()}
    try:
        again = gradients(results, incoming, leaves, create_graph=True)
        live = [name for name, each in again.items() if each.requires_grad]
        if not live or any(map(_is_cut_off, again.values())):
            return Derivatives(first, Unsupported(NO_SECOND_DERIVATIVE))
        directions = [tensors[direction_name(name)] for name in live]
        found = torch.autograd.grad([again[name] for name in live], list(by.values()), directions, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return Derivatives(first, Unsupported(f"{NO_SECOND_DERIVATIVE} ({describe_error(error, 150)})"))
    second = {second_name(name): got for name, got in zip(by, found)}
    zeros = {second_name(name): torch.zeros_like(by[name]) for name, got in zip(by, found) if got is None}
    return Derivatives(first | second | zeros, None, tuple(second if forgets else zeros))


def _is_cut_off(gradient: Tensor) -> bool:
    """Whether autograd lost track of it, or it passed through a `once_differentiable` function on its way."""
    if not gradient.requires_grad:
        return bool(gradient.detach().cpu().any())
    return any(node.name().endswith("::Error") for node in _nodes([gradient]))


def _saves_untracked_values(results: Tensors, arguments: Tensors) -> bool:
    """Whether a custom autograd function keeps something like a mean, which autograd takes for a constant."""
    for node in _nodes(results.values()):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            for each in (*node.saved_tensors, *vars(node).values()):
                is_untracked = isinstance(each, Tensor) and each.is_floating_point() and not each.requires_grad
                if is_untracked and not any(_is_same_view(each, argument) for argument in arguments.values()):
                    return True
    return False


def _nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Of the autograd graph that leads to these tensors."""
    pending, seen = [each.grad_fn for each in tensors], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            yield node
