"""Hears of the backward pass of one call, through hooks on the autograd graph. The graph itself stays as it is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from opconform.intercept.observer import ObservedCall
from opconform.intercept.tensors import UnreadableTensor, plain_tensor

Aside = Callable[[], AbstractContextManager[None]]
#: No operator is made of more nodes. A search that meets more has left the call.
MOST_NODES = 200
_INSEPARABLE = "its gradients cannot be told apart in the program's graph"


class _Window(NamedTuple):
    """Where a view lies in its base."""

    base_strides: tuple[int, ...]
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    is_reshaped: bool

    @classmethod
    def of(cls, view: Tensor, base: Tensor) -> _Window:
        is_dense = view.is_contiguous() and base.is_contiguous() and view.numel() == base.numel()
        is_reshaped = is_dense or _long_axes(view) == _long_axes(base)
        return cls(
            base.stride(), view.shape, view.stride(), int(view.storage_offset() - base.storage_offset()), is_reshaped
        )

    def cut(self, gradient: Tensor) -> Tensor:
        """The view's part of the base's gradient."""
        if self.is_reshaped:
            return gradient.reshape(self.shape)
        whole = gradient.new_empty_strided(gradient.shape, self.base_strides).copy_(gradient)
        return whole.as_strided(self.shape, self.strides, self.offset)


class _Source(NamedTuple):
    """Where an input's gradient goes: to a result of a node, or to a leaf."""

    owner: Any
    position: int
    window: _Window | None


class _Tap(NamedTuple):
    """An edge by which a gradient leaves the call."""

    node: Node
    slot: int


class BackwardPass:
    """Make it before the call, since a call in place gives its tensor another node."""

    def __init__(self, inputs: Mapping[str, Tensor], written: str | None) -> None:
        self._inputs, self._written = inputs, written
        self._sources = {name: _source(each, name == written) for name, each in inputs.items() if each.requires_grad}

    def listen(
        self, output: Tensor, observed: ObservedCall, aside: Aside, is_active: Callable[[], bool], cast: Collection[str]
    ) -> None:
        """`cast` names the inputs that autocast converted. The hooks work inside `aside()`, while `is_active()`."""
        # An in-place change of a view cuts the view's own node out of the graph, so its base's node is the one to use.
        base, inputs = output._base, self._inputs.values()
        if base is None or (self._written is None and any(base is each or base is each._base for each in inputs)):
            held, window = output, None
        else:
            held, window = base, _Window.of(output, base)
        if held.grad_fn is None:
            return
        listener = _Listener(observed, aside, is_active, self._sources)
        if observed.wants_gradients:
            for name, taps in self._taps(held.grad_fn, cast).items():
                for node, slot in taps:
                    node.register_hook(partial(listener.outgoing, name, slot))
                listener.terms[name] = len(taps)
        held.grad_fn.register_prehook(partial(listener.incoming, held.output_nr, window))

    def _taps(self, last: Node, cast: Collection[str]) -> dict[str, list[_Tap]]:
        """By input. Empty unless every edge that leaves the call is known to belong to one input."""
        sharing: dict[tuple[int, int], list[str]] = defaultdict(list)
        for name, source in self._sources.items():
            sharing[id(source.owner), source.position].append(name)
        converted = {key for key, names in sharing.items() if names[0] in cast}
        found: dict[tuple[int, int], list[_Tap]] = defaultdict(list)
        nodes = [last]
        for node in nodes:
            if len(nodes) > MOST_NODES or not node.next_functions:
                return {}
            for slot, (following, position) in enumerate(node.next_functions):
                if following is None:
                    continue
                if (key := _edge_key(following, position)) in converted:
                    return {}  # autocast acts inside this call, and the gradient has been converted back
                if following.name() == "ToCopyBackward0" and _edge_key(*following.next_functions[0]) in converted:
                    key = _edge_key(*following.next_functions[0])  # other calls may share autocast's copy
                if key in sharing:
                    found[key].append(_Tap(node, slot))
                elif not any(following is each for each in nodes):
                    nodes.append(following)
        taps = {}
        for key, names in sharing.items():
            if len(names) == 1 and found[key]:
                taps[names[0]] = found[key]
            elif len(found[key]) == len(names) and all(tap.node is last for tap in found[key]):
                taps |= {name: [tap] for name, tap in zip(names, found[key])}  # as in x * x
            else:
                return {}
        return taps


class _Listener:
    """The state of the hooks. It holds only what the graph holds already, so it keeps no activation alive."""

    def __init__(
        self, observed: ObservedCall, aside: Aside, is_active: Callable[[], bool], sources: Mapping[str, _Source]
    ) -> None:
        self._observed, self._aside, self._is_active, self._sources = observed, aside, is_active, sources
        #: How many edges lead to each input.
        self.terms: dict[str, int] = {}
        self._awaited: dict[str, list[Tensor | None]] = {}

    def incoming(self, position: int, window: _Window | None, gradients: Sequence[Tensor | None]) -> None:
        self._awaited = {}
        if (gradient := gradients[position]) is None or not self._observed.wants_backward or not self._is_active():
            return
        with self._aside():
            if self._observed.wants_gradients and not self.terms:
                raise UnreadableTensor(_INSEPARABLE)
            gradient = plain_tensor(gradient)
            wrt = tuple(name for name, each in self._sources.items() if _is_wanted(each.owner)) or tuple(self._sources)
            self._observed.backward(window.cut(gradient) if window else gradient, wrt)
            self._awaited = {name: [] for name in wrt if self.terms}

    def outgoing(self, name: str, slot: int, gradients: Sequence[Tensor | None], _: object) -> None:
        if name not in self._awaited:
            return
        with self._aside():
            gradient, window = gradients[slot], self._sources[name].window
            if gradient is not None:
                gradient = plain_tensor(gradient).to_dense().to("cpu", copy=True)  # autograd may add to it in place
                gradient = window.cut(gradient) if window else gradient
            self._awaited[name].append(gradient)
            if all(len(terms) == self.terms[each] for each, terms in self._awaited.items()):
                awaited, self._awaited = self._awaited, {}
                self._observed.gradients({each: _added(terms) for each, terms in awaited.items()})


def _added(terms: Sequence[Tensor | None]) -> Tensor | None:
    """Rounded once. None is autograd's word for zeros."""
    given = [term for term in terms if term is not None]
    if len(given) < 2:
        return given[0] if given else None
    return torch.stack(given).sum(0, dtype=torch.float64).to(given[0].dtype)


def _source(tensor: Tensor, is_written: bool) -> _Source:
    """The gradient of a view that is written goes to its base."""
    held = tensor._base if is_written and tensor._base is not None else tensor
    return _Source(held.grad_fn or held, held.output_nr, None if held is tensor else _Window.of(tensor, held))


def _edge_key(node: Any, position: int) -> tuple[int, int]:
    is_leaf = node is not None and not node.next_functions
    return id(getattr(node, "variable", node) if is_leaf else node), position


def _long_axes(tensor: Tensor) -> list[tuple[int, int]]:
    return [(size, step) for size, step in zip(tensor.shape, tensor.stride()) if size != 1]


def _is_wanted(source: Tensor | Node) -> bool:
    """`autograd.grad` and `backward(inputs=...)` skip the gradients that they do not need."""
    if isinstance(source, Tensor):
        if torch._C._functorch.is_functorch_wrapped_tensor(source):  # what torch.func differentiates by
            return True
        with torch.enable_grad():
            source = get_gradient_edge(source).node
    try:
        return bool(torch._C._will_engine_execute_node(source))
    except RuntimeError:  # torch's answer for a leaf whose gradient autograd.grad returns
        return True
