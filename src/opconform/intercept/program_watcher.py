"""Tells an observer of each call of our operators in a program, and leaves what the program computes alone."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from opconform.cases.model import Arguments, tensors_among
from opconform.custom.files import REGISTERED_IN
from opconform.errors import CaseError, describe_error
from opconform.intercept import torch_name
from opconform.intercept.followed import FollowedCall
from opconform.intercept.observer import Observer
from opconform.intercept.operators import find_operator, foreach_calls
from opconform.intercept.patches import noticing_processes, replaced, uncompiled
from opconform.intercept.places import Places
from opconform.intercept.spellings import COMPOSITES
from opconform.intercept.tensors import OtherDtype, UnreadableTensor, is_rewritten, wrappers
from opconform.intercept.uncovered import operator_name
from opconform.intercept.watcher import Watcher
from opconform.operators.spellings import Found, NoComputation

#: They give up their fused inference path, and so round differently, under any function mode.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUSED_PARTS = (
    *_FUSED,
    *(nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.LayerNorm, nn.Dropout),
    *(nn.ModuleList, nn.ReLU, nn.GELU),
)

PROCESSES = "any calls in the processes that the program started"
_THREADS = "any calls in the threads that started before the capture"


class ProgramWatcher(Watcher):
    """Also looks inside TorchScript and `torch.func`, and keeps count of whatever it cannot report."""

    def __init__(self, observer: Observer, places: Places) -> None:
        super().__init__()
        self._observer, self._places = observer, places
        #: Calls of operators that opconform lacks, by name.
        self.uncovered: Counter[str] = Counter()
        #: Calls of our operators that could not be reported, by cause.
        self.missed: Counter[str] = Counter()
        #: Where the program may have made calls that no mode can see.
        self.unwatched: set[str] = set()
        self._process: int | None = None
        #: The threads whose calls a `_KernelMode` sees just now.
        self._threads_at_kernels: set[int] = set()

    def is_active(self) -> bool:
        """False in a forked child, and after the end, which threads and hooks may outlive."""
        return self._process == os.getpid()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if not self._is_watching() or _is_torchs_own(func, types):
            return self.pass_on(func, args, kwargs)
        if rows := foreach_calls(func, args):
            return self._foreach(rows, partial(func, *args, **kwargs), kwargs)
        if not self._observer.admits(func, args):
            return self.pass_on(func, args, kwargs)
        if getattr(func, "__name__", None) in COMPOSITES and func.__name__ not in REGISTERED_IN:
            return self._at_kernels(func, *args, **kwargs)
        found = self.find(func, args, kwargs)
        if found is None:
            return self.pass_on(func, args, kwargs)
        tensors = tensors_among(found[1], Tensor).values()
        if any(map(is_rewritten, tensors)):
            if torch.is_grad_enabled() and any(layer.requires_grad for each in tensors for layer in wrappers(each)):
                self.missed[f"{found[0]} backward: torch.func differentiates it under vmap"] += 1
            return self._at_kernels(func, *args, **kwargs)
        result, followed = self.observe(found, partial(func, *args, **kwargs))
        followed.await_backward(self.is_active)
        return result

    def _is_watching(self) -> bool:
        return self.is_active() and threading.get_ident() not in self._threads_at_kernels

    def find(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Found | None:
        """Our operator and its arguments. Any other call is counted."""
        with suppress(Exception):  # an odd callable or argument is the program's own business
            try:
                if found := find_operator(func, args, kwargs):
                    return found
            except NoComputation:
                return None
            except CaseError as error:
                self.missed[f"{torch_name(func)}: {error}"] += 1
                return None
            if isinstance(func, torch._ops.HigherOrderOperator):
                self.unwatched.add(f"any calls inside {func.name()}")
            elif name := operator_name(func):
                self.uncovered[name] += 1
        return None

    def observe(self, found: Found, run: Callable[[], Any]) -> tuple[Any, FollowedCall]:
        followed = self._follow(found)
        try:
            result = run()
        except Exception as error:
            followed.raised(error)
            raise
        followed.returned(result)
        return result, followed

    def _follow(self, found: Found) -> FollowedCall:
        return FollowedCall(*found, self._places.current(), self._observer, self._aside)

    def _foreach(self, rows: list[tuple[Any, list[Any]]], run: Callable[[], Any], kwargs: Arguments) -> Any:
        """An optimiser's call on lists of tensors counts as a call on each. No backward pass is followed."""
        followed = {}
        with torch.no_grad():
            for position, (method, row) in enumerate(rows):
                if self._observer.admits(method, row) and (found := self.find(method, row, kwargs)):
                    followed[position] = self._follow(found)
        try:
            results = run()
        except Exception as error:
            for each in followed.values():
                each.raised(error)
            raise
        for position, each in followed.items():
            each.returned(results[position] if results else None)
        return results

    @contextmanager
    def _aside(self, op: str) -> Iterator[None]:
        """For our own work, which the program's modes must not see and whose errors must not reach it."""
        try:
            with (
                torch._C.DisableTorchFunction(),
                torch._C._DisableFuncTorch(),
                _disable_current_modes(),
                torch.no_grad(),
            ):
                yield
        except OtherDtype as error:
            self.uncovered[f"{op} {error}"] += 1
        except Exception as error:
            self.missed[f"{op}: {error if isinstance(error, UnreadableTensor) else describe_error(error, 150)}"] += 1

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
            self.unwatched.add(_THREADS)
        with ExitStack() as stack:
            self._process = os.getpid()
            stack.callback(setattr, self, "_process", None)
            for kind in _FUSED:
                stack.enter_context(replaced(kind, "__call__", self._around_fused))
            for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
                stack.enter_context(replaced(script, "__call__", self._in_script))
            stack.enter_context(noticing_processes(partial(self.unwatched.add, PROCESSES)))
            stack.enter_context(self._places.noting_parents())
            if self._observer.undoes_compiling:
                stack.enter_context(uncompiled())
            stack.enter_context(super().everywhere())
            yield

    def _run_backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        gradients = super()._run_backward(run, *args, **kwargs)
        if torch._C._current_graph_task_id() == -1:  # not a checkpoint's pass within a pass
            self._observer.backward_ended()
        return gradients

    def _in_script(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_watched = self in _get_current_function_mode_stack() and self._is_watching() and not torch._C._is_tracing()
        if is_watched and self._observer.admits(call, args):
            return self._at_kernels(call, *args, **kwargs)
        return call(*args, **kwargs)

    def _at_kernels(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a call whose inside no function mode can see."""
        kernels = _KernelMode(self)
        self._threads_at_kernels.add(threading.get_ident())
        try:
            with kernels:
                return call(*args, **kwargs)
        finally:
            self._threads_at_kernels.remove(threading.get_ident())
            kernels.settle()

    def _around_fused(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = _get_current_function_mode_stack()[-1:] == [self]
        if not is_ours or module.training or not all(type(each) in _FUSED_PARTS for each in module.modules()):
            return call(module, *args, **kwargs)
        if torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters()):
            return call(module, *args, **kwargs)  # that rules the fused path out
        with _pop_mode_temporarily():
            if self._is_watching() and self._observer.admits(call, args):
                return self._at_kernels(call, module, *args, **kwargs)
            return call(module, *args, **kwargs)


class _KernelMode(TorchDispatchMode):
    """Sees calls as the kernels get them: after vmap, autocast and autograd, with composites taken apart."""

    def __init__(self, watcher: ProgramWatcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._last: FollowedCall | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.settle()
        run = partial(func, *args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():  # the program's function modes never saw these calls
            found = self._watcher.find(func, args, kwargs or {})
            if found is None:
                return run()
            result, self._last = self._watcher.observe(found, run)
            return result

    def settle(self) -> None:
        """By the next call the last result has its node, and no in-place operator has replaced it yet."""
        waiting, self._last = self._last, None
        if waiting:
            waiting.await_backward(self._watcher.is_active)


def _is_torchs_own(func: Any, types: Sequence[type]) -> bool:
    """A tracer's call, or a step of a built-in backward pass that a device runs through Python."""
    is_step = isinstance(func, torch._ops.OpOverload) and torch._C._current_graph_task_id() != -1
    return is_step or torch._C._is_tracing() or any(issubclass(each, torch.fx.Proxy) for each in types)
