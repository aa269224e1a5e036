"""Sees each torch call that a test makes, and hands our operators to the router and the audit."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opconform.cases.model import Arguments
from opconform.compat import blanks, places
from opconform.compat.routing import Router
from opconform.compat.strict.audit import Audit
from opconform.compat.values import is_on_npu, tensors_in
from opconform.intercept import recognise, torch_name
from opconform.simulator.vendor import overridable


class Watcher(TorchFunctionMode):
    def __init__(self, router: Router | None, audit: Audit | None) -> None:
        super().__init__()
        self._router, self._audit = router, audit
        if router:  # torch would show these only as the interpolate that they call
            for name in ("upsample", "upsample_nearest", "upsample_bilinear"):
                setattr(F, name, overridable(getattr(F, name)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = torch_name(func), kwargs or {}
        if name in blanks.MAKERS and places.is_users(sys._getframe(1).f_code.co_filename):
            return blanks.fill(func(*args, **kwargs))
        if not (self._router or self._audit):
            return func(*args, **kwargs)
        operands = tensors_in([args, list(kwargs.values())])
        found = recognise(func, args, kwargs) if operands and all(map(is_on_npu, operands)) else None
        if found:
            result = self._operator(*found, partial(_call_with, func, args, kwargs, found[1]), kwargs)
        else:
            result = func(*args, **kwargs)
            if self._router and any(map(is_on_npu, operands)):
                self._router.passed_by(name)
        return self._audit.saw(name, operands, result, ours=found is not None) if self._audit else result

    def _operator(self, op: str, args: Arguments, on_npu: Callable[[Arguments], Any], kwargs: Arguments) -> Any:
        destinations = tensors_in([kwargs.get(name) for name in ("out", "output", "indices")])
        run = partial(self._router.run, op, on_npu) if self._router else on_npu
        result = self._audit.run(op, args, run) if self._audit else run(args)
        for destination, part in zip(destinations, tensors_in(result)):
            if destination is not part:
                destination.resize_(part.shape).copy_(part)
        return result if not destinations else destinations[0] if len(destinations) == 1 else tuple(destinations)


def _call_with(func: Any, args: Any, kwargs: Arguments, before: Arguments, after: Arguments) -> Any:
    """The test's own call, with the tensors of `after` in place of those of `before`."""
    swaps = [(old, after[name]) for name, old in before.items() if isinstance(old, Tensor)]

    def swapped(value: Any) -> Any:
        at = next((at for at, (old, _) in enumerate(swaps) if old is value), None)
        return value if at is None else swaps.pop(at)[1]

    # One tensor may fill two parameters, so keywords are matched by name first.
    named = {name: after[name] for name in kwargs if isinstance(before.get(name), Tensor)}
    return func(*map(swapped, args), **{name: named.get(name, swapped(value)) for name, value in kwargs.items()})
