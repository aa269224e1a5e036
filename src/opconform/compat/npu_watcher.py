"""Sees each torch call that a test makes, and hands our operators to the router and the audit."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from opconform.cases.model import Arguments, tensors_among
from opconform.cases.names import OUT
from opconform.compat import blanks, places
from opconform.compat.routing import Router
from opconform.compat.strict.audit import Audit
from opconform.compat.values import is_on_npu, tensors_in
from opconform.declaration.registry import get_operator
from opconform.intercept import recognise, torch_name
from opconform.intercept.spellings import HIDDEN, in_families
from opconform.intercept.watcher import Watcher
from opconform.simulator.internals import is_tracing
from opconform.simulator.state import state
from opconform.simulator.vendor import overridable

_TRANSFORMED = "was made by TorchScript, a tracer or torch.func, which keep it on the device"


class _CallsUnderWay(threading.local):
    #: How many of the test's torch calls have begun and not ended on this thread.
    count = 0


class NpuWatcher(Watcher):
    def __init__(self, router: Router | None, audit: Audit | None) -> None:
        super().__init__()
        self._router, self._audit, self._under_way = router, audit, _CallsUnderWay()
        if router:
            for name in HIDDEN:
                setattr(F, name, overridable(getattr(F, name)))

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        with super().everywhere(), patch.object(state, "observer", self._computed):
            yield

    def _computed(self, name: str) -> None:
        """The simulated device ran an operator, which may have gone round this mode."""
        if self._router and not self._under_way.count:
            self._router.passed_by(name, _TRANSFORMED)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        name, kwargs = torch_name(func), kwargs or {}
        if name in blanks.MAKERS and places.is_users(sys._getframe(1).f_code.co_filename):
            return blanks.fill(func(*args, **kwargs))
        if not (self._router or self._audit):
            return func(*args, **kwargs)
        self._under_way.count += 1
        try:
            return self._call(name, func, args, kwargs)
        finally:
            self._under_way.count -= 1

    def _call(self, name: str, func: Any, args: Any, kwargs: Arguments) -> Any:
        operands = tensors_in([args, list(kwargs.values())])
        found = recognise(func, args, kwargs) if operands and all(map(is_on_npu, operands)) else None
        if found and not in_families(found[0]):
            is_plain = found[0] == name and kwargs.get(OUT) is None and not _is_transforming()
            if is_plain and not _writes(*found):
                return self._incidental(*found, partial(_call_with, func, args, kwargs, found[1]), operands)
            found = None
        if found and not _is_transforming():
            op, given = found
            run = partial(_call_with, func, args, kwargs, given)
            if self._router:
                run = partial(_routed, partial(self._router.run, op, run), kwargs)
            return self._audit.run(op, given, run) if self._audit else run(given)
        result = self.pass_on(func, args, kwargs)
        if self._router and found:
            self._router.passed_by(name, _TRANSFORMED)
        elif self._router and any(map(is_on_npu, operands)):
            self._router.passed_by(name)
        return self._audit.saw(name, operands, result) if self._audit else result

    def _incidental(self, op: str, args: Arguments, run: Callable[[Arguments], Any], operands: list[Tensor]) -> Any:
        """It is routed and judged where that is possible, but the test may be about something else."""
        if self._router:
            run = partial(self._router.run, op, run)
        return self._audit.saw(op, operands, self._audit.judge(op, args, run)) if self._audit else run(args)


def _writes(op: str, args: Arguments) -> bool:
    return bool(get_operator(op).destination(args) or get_operator(op).updated(args))


def _is_transforming() -> bool:
    """Whether tensors stand for more than their values, which a copy on the CPU would lose."""
    forward_mode = vars(torch.autograd.forward_ad)["_current_level"] >= 0
    return forward_mode or is_tracing() or torch._C._are_functorch_transforms_active()


def _routed(run: Callable[[Arguments], Any], kwargs: Arguments, args: Arguments) -> Any:
    """The backend's results, in the call's `out=` tensors if it has any."""
    result = run(args)
    destinations = tensors_in([kwargs.get(name) for name in ("out", "output", "indices")])
    for destination, part in zip(destinations, tensors_in(result)):
        if destination is not part:
            destination.resize_(part.shape).copy_(part)
    if not destinations:
        return result
    return destinations[0] if len(destinations) == 1 else tuple(destinations)


def _call_with(func: Any, args: Any, kwargs: Arguments, before: Arguments, after: Arguments) -> Any:
    """The test's own call, with the tensors of `after` in place of those of `before`."""
    new = tensors_among(after, Tensor)
    swaps = [(old, new[name]) for name, old in tensors_among(before, Tensor).items()]

    def swapped(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(swapped, value))
        at = next((at for at, (old, _) in enumerate(swaps) if old is value), None)
        return value if at is None else swaps.pop(at)[1]

    # One tensor may fill two parameters, so keywords are matched by name first.
    named = {name: after[name] for name in kwargs if isinstance(before.get(name), Tensor)}
    return func(*map(swapped, args), **{name: named.get(name, swapped(value)) for name, value in kwargs.items()})
