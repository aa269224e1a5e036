"""A call on real tensors, and the run of its reference in float64."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, tensors_among, with_tensors
from opconform.cases.names import OUTPUT, incoming_name, second_name
from opconform.declaration.operator import Operator
from opconform.lazy import lazy

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Operands:
    """A call on real CPU tensors. Its arguments hold no `out`."""

    args: Arguments
    #: The incoming gradient of each result that has one.
    incoming: Tensors = field(default_factory=dict)
    wrt: tuple[str, ...] = ()
    #: For second derivatives, the direction for each of `wrt`.
    directions: Tensors = field(default_factory=dict)
    #: Known to hold no NaN or infinity, which spares a search.
    finite: bool = False
    #: Known to be independent and far apart, which allows statistical tests.
    spread: bool = False

    @lazy
    def tensors(self) -> Tensors:
        return tensors_among(self.args, Tensor)

    @lazy
    def input(self) -> Tensor:
        return next(iter(self.tensors.values()))

    def every_tensor(self) -> list[Tensor]:
        return [*self.tensors.values(), *self.incoming.values(), *self.directions.values()]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Operands:
        """With `change` applied to every tensor."""

        def each(tensors: Tensors) -> Tensors:
            return {name: change(tensor) for name, tensor in tensors.items()}

        args = with_tensors(self.args, each(self.tensors))
        return Operands(args, each(self.incoming), self.wrt, each(self.directions), self.finite, self.spread)


@dataclass
class Evaluation:
    """The reference's run. `results` holds each result by its name, and each gradient by the name of its tensor."""

    operator: Operator
    #: From float64 arguments to the results by name.
    function: Callable[[Arguments], Tensors]
    args: Arguments
    incoming: Tensors
    wrt: tuple[str, ...]
    #: The call's real dtype, that of the operator's first dtype variable.
    dtype: torch.dtype
    spread: bool = False
    #: The arguments in their real dtypes.
    real: Arguments = field(default_factory=dict)
    results: Tensors = field(init=False)

    def __post_init__(self) -> None:
        if not self.wrt:
            with torch.set_grad_enabled(False):
                self.results = self.function(self.args)
            return
        with torch.enable_grad():
            leaves, results = self._tracked()
            gradients = _gradients({name: results[name] for name in self.incoming}, self.incoming, leaves)
        self.results = {**{name: each.detach() for name, each in results.items()}, **gradients}

    def _tracked(self) -> tuple[Tensors, Tensors]:
        leaves = {name: self.tensors[name].detach().requires_grad_() for name in self.wrt}
        return leaves, self.function(with_tensors(self.args, leaves))

    @lazy
    def tensors(self) -> Tensors:
        return tensors_among(self.args, Tensor)

    @property
    def gradient(self) -> Tensor:
        """The incoming gradient of the first result."""
        return self.incoming[OUTPUT]

    def changed(self, gradient: Tensor | None = None, **args: Any) -> Tensors:
        """The results for other arguments, or for another incoming gradient."""
        incoming = self.incoming if gradient is None else {**self.incoming, OUTPUT: gradient}
        return replace(self, args={**self.args, **args}, incoming=incoming).results

    def on(self, change: Callable[[Tensor], Tensor], **fields: Any) -> Evaluation:
        """The run with `change` applied to every floating-point tensor."""
        floats = {name: change(each) for name, each in self.tensors.items() if each.is_floating_point()}
        incoming = {name: change(each) for name, each in self.incoming.items()}
        return replace(self, args=with_tensors(self.args, floats), incoming=incoming, **fields)

    def only(self, result: str) -> Evaluation:
        """The run of an operator whose one output is this result."""
        incoming = {OUTPUT: self.incoming[result]} if result in self.incoming else {}
        wrt = self.wrt if incoming else ()
        return replace(self, function=lambda args: {OUTPUT: self.function(args)[result]}, incoming=incoming, wrt=wrt)

    @lazy
    def magnitudes(self) -> Tensors:
        """The results on absolute values. Where the operator is a sum of products, that is each sum's size."""
        return self.on(torch.abs).results

    def is_finite(self) -> bool:
        return all(each.isfinite().all() for each in (*self.tensors.values(), *self.incoming.values()))

    def second_derivatives(self, directions: Tensors) -> Tensors:
        """Of the sum of each gradient times its direction, by each of `wrt` and by each incoming gradient."""
        with torch.enable_grad():
            leaves, results = self._tracked()
            incoming = {name: each.detach().requires_grad_() for name, each in self.incoming.items()}
            first = _gradients({name: results[name] for name in incoming}, incoming, leaves, create_graph=True)
            leaves |= {incoming_name(name): each for name, each in incoming.items()}
            return {second_name(name): each for name, each in _gradients(first, directions, leaves).items()}


def _gradients(outputs: Tensors, incoming: Tensors, leaves: Tensors, *, create_graph: bool = False) -> Tensors:
    tracked = [name for name, each in outputs.items() if each.requires_grad]
    if not tracked:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    gradients = torch.autograd.grad(
        [outputs[name] for name in tracked],
        list(leaves.values()),
        [incoming[name] for name in tracked],
        create_graph=create_graph,
        materialize_grads=True,
    )
    return dict(zip(leaves, gradients))


def call_with(function: Callable[..., Any], args: Arguments) -> Any:
    """Calls `function` with those of the operator's arguments that it names."""
    signature = inspect.signature(function)
    if any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        return function(**args)
    bound = signature.bind_partial()
    bound.arguments.update({name: args[name] for name in signature.parameters if name in args})
    return function(*bound.args, **bound.kwargs)
