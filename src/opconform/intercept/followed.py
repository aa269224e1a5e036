"""Follows one call of the program from its arguments to its backward pass, and tells the observer."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opconform.cases.model import Arguments, tensors_among, with_tensors
from opconform.declaration.registry import get_operator
from opconform.errors import describe_error
from opconform.intercept.autocast import cast_tensors, is_autocast
from opconform.intercept.gradients import BackwardPass
from opconform.intercept.observer import ObservedCall, Observer
from opconform.intercept.places import Place
from opconform.intercept.tensors import plain_tensor


class FollowedCall:
    """Make it just before the call. `aside` takes a name for the work inside it, and swallows that work's errors."""

    def __init__(
        self,
        op: str,
        args: Arguments,
        place: Place,
        observer: Observer,
        aside: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._op, self._operator, self._args, self._aside = op, get_operator(op), args, aside
        self._tensors: dict[str, Tensor] = tensors_among(args, Tensor)
        wrt = tuple(name for name, each in self._tensors.items() if torch.is_grad_enabled() and each.requires_grad)
        self._report = partial(observer.forward, op, place=place, wrt=wrt)
        self._observed: ObservedCall | None = None
        self._backward: BackwardPass | None = None
        self._output: Tensor | None = None
        self._cast: dict[str, Tensor] = {}
        #: The arguments as they were, while their report waits for the result to tell what autocast made of them.
        self._unreported: Arguments | None = None
        with aside(op):
            plain = {name: plain_tensor(each) for name, each in self._tensors.items()}
            destination = self._operator.destination(args)
            self._backward = BackwardPass(self._tensors, destination) if wrt else None
            if any(map(is_autocast, plain.values())) and not destination:
                updated = {name: plain[name].clone() for name in self._operator.updated(args).values()}
                self._unreported = with_tensors(args, plain | updated)
            else:  # now, in case it crashes
                self._observed = self._report(with_tensors(args, plain))

    def raised(self, error: BaseException) -> None:
        with self._aside(self._op):
            if self._unreported is not None:
                self._observed = self._report(self._unreported)
            if self._observed:
                self._observed.raised(describe_error(error, 200))

    def returned(self, result: Any) -> None:
        with self._aside(self._op):
            returned = next(iter(self._tensors.values())) if result is None else result  # `x[i] = y` returns nothing
            values = returned if isinstance(returned, (tuple, list)) else (returned,)
            if not isinstance(values[0], Tensor):  # NotImplemented, after which Python asks the other operand
                raise TypeError(f"it returned {type(values[0]).__name__}")
            self._output = next(
                (each for each in values if torch.is_tensor(each) and each.is_floating_point()), values[0]
            )
            if self._unreported is not None:
                self._cast = cast_tensors(self._op, self._unreported, self._output)
                self._observed = self._report(with_tensors(self._unreported, self._cast))
            if self._observed:
                results = dict(zip(self._operator.returned_names(self._args, len(values)), values))
                results |= {name: self._args[tensor] for name, tensor in self._operator.updated(self._args).items()}
                self._observed.returned({name: plain_tensor(each) for name, each in results.items()})

    def await_backward(self, is_active: Callable[[], bool]) -> None:
        """Call it once autograd has given the result its node."""
        if self._observed and self._backward and self._output is not None:
            aside = partial(self._aside, f"{self._op} backward")
            with aside():
                self._backward.listen(self._output, self._observed, aside, is_active, self._cast.keys())
