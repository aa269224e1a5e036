"""Chooses the calls to judge. It sees every torch call of the program, so turning one down must cost little."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from opconform.custom.files import REGISTERED_IN
from opconform.intercept import torch_name
from opconform.intercept.places import Places, callers, running_module
from opconform.intercept.spellings import COMPOSITES, METHODS, WITH_EXTRAS
from opconform.intercept.uncovered import operator_name
from opconform.watching.selection import Wanted
from opconform.watching.steps import StepCounter

#: So many of its innermost frames tell one site from another.
FRAMES = 8
#: In one step, a site is judged for this many times `Wanted.calls`, if its tensors differ in shape.
SHAPES = 12


@dataclass
class _Site:
    """One line of code in one layer, on one dtype, with or without gradients."""

    is_wanted: bool
    #: The model whose every run begins here, if any.
    begins: str | None
    #: The latest step in which it ran, and in how many it has.
    step: int = 0
    steps: int = 0
    #: In the latest step, the calls that were judged, by shape.
    judged: Counter[object] = field(default_factory=Counter)

    def takes(self, step: int, tensor: Tensor | None, calls: int) -> bool:
        if step != self.step:
            self.step, self.steps = step, self.steps + 1
            self.judged.clear()
        if self.steps > calls:
            return False
        shape = None if tensor is None or tensor.is_nested else str(tensor.shape)
        is_taken = self.judged[shape] < calls and self.judged.total() < SHAPES * calls
        if is_taken:
            self.judged[shape] += 1
        return is_taken


class Sampler:
    def __init__(self, wanted: Wanted, places: Places, steps: StepCounter) -> None:
        self._wanted, self._places, self._steps = wanted, places, steps
        self._sites: dict[object, _Site] = {}
        #: The code of each model's first site.
        self._beginnings: dict[str, object] = {}
        #: By a function's name: whether it is more than a view or a question about a tensor.
        self._computes = dict.fromkeys(("__call__", "_wrapped_call_impl"), True)  # TorchScript, and a fused module

    def admits(self, func: Any, args: Sequence[Any]) -> bool:
        wanted, steps, name = self._wanted, self._steps, getattr(func, "__name__", "")
        if (computes := self._computes.get(name)) is None:
            computes = self._computes[name] = _may_compute(func)
        if not computes or steps.current > wanted.last_step:
            return False
        tensor = args[0] if args and isinstance(args[0], Tensor) else None
        with torch._C.DisableTorchFunction():  # the program's own modes must not see us look at its tensor
            site = self._site(name, None if tensor is None else tensor.dtype)
            if site.begins and _is_new_run():
                steps.model_began(site.begins)
            if not (site.is_wanted and wanted.first_step <= steps.current <= wanted.last_step):
                return False
            return wanted.calls is None or site.takes(steps.current, tensor, wanted.calls)

    def _site(self, function: str, dtype: torch.dtype | None) -> _Site:
        frame: FrameType | None = sys._getframe(3)
        lines: list[object] = []
        module = None
        while frame is not None and (module := running_module(frame)) is None:
            if len(lines) < FRAMES:
                lines.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        layer = None if module is None else self._places.known(module) or self._places.current().layer
        code, in_backward = (layer, function, *lines), torch._C._current_graph_task_id() != -1
        key = code, dtype, torch.is_grad_enabled(), in_backward
        if (site := self._sites.get(key)) is None:
            is_first = layer and not in_backward and self._beginnings.setdefault(layer.model, code) == code
            is_wanted = not self._wanted.modules or bool(layer and self._wanted.has_module(layer.path, layer.model))
            site = self._sites[key] = _Site(is_wanted, layer.model if layer and is_first else None)
        return site


def _may_compute(func: Any) -> bool:
    name = torch_name(func)
    is_known = any(name in names for names in (METHODS, WITH_EXTRAS, COMPOSITES)) or bool(REGISTERED_IN)
    return is_known or isinstance(func, torch._ops.HigherOrderOperator) or bool(operator_name(func))


def _is_new_run() -> bool:
    """Whether this call of the outermost module is met for the first time, and not again in a loop inside it."""
    *_, outermost = (frame for frame in callers(sys._getframe(1)) if running_module(frame) is not None)
    # A frame cannot be remembered without keeping its tensors alive, so it gets a mark that only a debugger reads.
    is_new, outermost.f_trace_lines = outermost.f_trace_lines, False
    return is_new
