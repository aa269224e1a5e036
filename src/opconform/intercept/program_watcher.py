"""Tells an observer of each call of our operators in a program, and leaves what the program computes alone."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from opconform.cases.model import Arguments, tensors_among, with_tensors
from opconform.custom.files import REGISTERED_IN
from opconform.declaration.registry import get_operator
from opconform.errors import CaseError, describe_error
from opconform.intercept import describe_call, torch_name
from opconform.intercept.gradients import on_backward
from opconform.intercept.operators import find_operator, foreach_calls
from opconform.intercept.patches import noticing_processes, replaced, uncompiled
from opconform.intercept.places import current_place
from opconform.intercept.spellings import COMPOSITES
from opconform.intercept.tensors import OtherDtype, UnreadableTensor, is_rewritten, plain_tensor, wrappers
from opconform.intercept.uncovered import operator_name
from opconform.intercept.watcher import Watcher
from opconform.operators.spellings import Found, NoComputation
from opconform.tensors.values import TORCH_DTYPES

#: They give up their fused inference path, and so round differently, under any function mode.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUSED_PARTS = (
    *_FUSED,
    *(nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.LayerNorm, nn.Dropout),
    *(nn.ModuleList, nn.ReLU, nn.GELU),
)

_PROCESSES = "any calls in the processes that the program started; use opconform.capture() inside them"
_THREADS = "any calls in the threads that started before the capture"


class ObservedCall(Protocol):
    """Is told what became of one call."""

    def raised(self, error: str) -> None: ...

    def backward(self, gradient: Tensor, wrt: tuple[str, ...]) -> None:
        """A backward pass brought `gradient`, and computes the gradients of the tensors that `wrt` names."""


class Observer(Protocol):
    """What a `ProgramWatcher` works for. The program never sees its torch calls, or its errors in reading a call."""

    def forward(self, op: str, args: Arguments, place: str, wrt: tuple[str, ...]) -> ObservedCall:
        """The module or line `place` calls `op`. The tensors that `wrt` names require gradients."""


class ProgramWatcher(Watcher):
    """Also looks inside TorchScript and `torch.func`, and keeps count of whatever it cannot report."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer
        #: Calls of operators that opconform lacks, by name.
        self.uncovered: Counter[str] = Counter()
        #: Calls of our operators that could not be reported, by cause.
        self.missed: Counter[str] = Counter()
        #: Where the program may have made calls that no mode can see.
        self.unwatched: set[str] = set()
        self._process: int | None = None
        #: The threads whose calls a `_KernelMode` sees just now.
        self._threads_at_kernels: set[int] = set()

    @property
    def active(self) -> bool:
        """False in a forked child, and after the end, which threads and hooks may outlive."""
        return self._process == os.getpid()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if not self._is_watching() or _is_torchs_own(func, types):
            return self.pass_on(func, args, kwargs)
        if getattr(func, "__name__", None) in COMPOSITES and func.__name__ not in REGISTERED_IN:
            return self._at_kernels(func, *args, **kwargs)
        found = self.find(func, args, kwargs)
        if found is None:
            return self.pass_on(func, args, kwargs)
        tensors = _tensors(found[1]).values()
        if any(map(is_rewritten, tensors)):
            if torch.is_grad_enabled() and any(layer.requires_grad for each in tensors for layer in wrappers(each)):
                self.missed[f"{found[0]} backward: torch.func differentiates it under vmap"] += 1
            return self._at_kernels(func, *args, **kwargs)
        result, await_backward = self.observe(*found, partial(func, *args, **kwargs))
        await_backward()
        return result

    def _is_watching(self) -> bool:
        return self.active and threading.get_ident() not in self._threads_at_kernels

    def find(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Found | None:
        """Our operator and its arguments. Any other call is counted."""
        with suppress(Exception):  # an odd callable or argument is the program's own business
            if (calls := foreach_calls(func, args)) is not None:
                for method, row in calls:
                    if each := self.find(method, row, kwargs):
                        self._report(*each, current_place(), ())
                return None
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

    def observe(self, op: str, args: Arguments, run: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """The result of `run`, and what to call once autograd has given that result its node."""
        tensors = _tensors(args)
        wrt = tuple(name for name, tensor in tensors.items() if torch.is_grad_enabled() and tensor.requires_grad)
        place = current_place()

        report = partial(self._report, op, args, place, wrt)
        # Before the call, in case it crashes; but only the result tells what autocast made of the dtypes.
        autocast = any(map(_is_autocast, tensors.values())) and not get_operator(op).destination(args)
        observed = None if autocast else report()
        try:
            result = run()
        except Exception as error:
            if autocast:
                observed = report()
            if observed:
                observed.raised(describe_error(error, 200))
            raise
        returned = next(iter(tensors.values())) if result is None else result  # `x[i] = y` returns nothing
        results = returned if isinstance(returned, (tuple, list)) else (returned,)
        output = next((each for each in results if isinstance(each, Tensor) and each.is_floating_point()), results[0])
        if autocast:
            observed = report(output)

        def await_backward() -> None:
            if observed and wrt:
                with self._aside(op):
                    aside = partial(self._aside, f"{op} backward")
                    on_backward(output, tensors, aside, partial(self._report_backward, observed))

        return result, await_backward

    def _report(
        self, op: str, args: Arguments, place: str, wrt: tuple[str, ...], output: Tensor | None = None
    ) -> ObservedCall | None:
        with self._aside(op):
            plain = with_tensors(args, {name: plain_tensor(tensor) for name, tensor in _tensors(args).items()})
            return self._observer.forward(op, plain if output is None else _as_cast(op, plain, output), place, wrt)
        return None

    def _report_backward(self, observed: ObservedCall, gradient: Tensor, wrt: tuple[str, ...]) -> None:
        if self.active:
            observed.backward(gradient, wrt)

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
            stack.enter_context(noticing_processes(partial(self.unwatched.add, _PROCESSES)))
            stack.enter_context(uncompiled())
            stack.enter_context(super().everywhere())
            yield

    def _in_script(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self in _get_current_function_mode_stack() and self._is_watching() and not torch._C._is_tracing():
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
        self.uncovered[f"nn.{type(module).__name__}"] += 1
        with _pop_mode_temporarily():
            return call(module, *args, **kwargs)


class _KernelMode(TorchDispatchMode):
    """Sees calls as the kernels get them: after vmap, autocast and autograd, with composites taken apart."""

    def __init__(self, watcher: ProgramWatcher) -> None:
        super().__init__()
        self._watcher = watcher
        self._await_backward: Callable[[], None] | None = None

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
            result, self._await_backward = self._watcher.observe(*found, run)
            return result

    def settle(self) -> None:
        """By the next call the last result has its node, and no in-place operator has replaced it yet."""
        waiting, self._await_backward = self._await_backward, None
        if waiting:
            waiting()


def _tensors(args: Arguments) -> dict[str, Tensor]:
    return tensors_among(args, Tensor)


def _is_torchs_own(func: Any, types: Sequence[type]) -> bool:
    """A tracer's call, or a step of a built-in backward pass that a device runs through Python."""
    is_step = isinstance(func, torch._ops.OpOverload) and torch._C._current_graph_task_id() != -1
    return is_step or torch._C._is_tracing() or any(issubclass(each, torch.fx.Proxy) for each in types)


def _is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _as_cast(op: str, args: Arguments, output: Tensor) -> Arguments:
    """Where autocast acts, it gives all tensors the output's dtype. It did not if the call as written gives that."""
    operator, tensors = get_operator(op), _tensors(args)
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    variables = {(operator.variable_of(name), tensor.dtype) for name, tensor in floats.items()}
    is_users_kernel = op in REGISTERED_IN and not hasattr(torch.ops.aten, op)
    if is_users_kernel or len(variables) == len(dict(variables)):
        written = next(iter(describe_call(op, args).results.values())).dtype
        if TORCH_DTYPES[written] == output.dtype or not output.is_floating_point():
            return args
    return with_tensors(args, {name: tensor.to(output.dtype) for name, tensor in floats.items()})
