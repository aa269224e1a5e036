"""Sees a program's torch calls, and leaves what they compute alone."""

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
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from opconform.capturing.gradients import on_backward
from opconform.capturing.ledger import Ledger, Visit
from opconform.capturing.operators import COMPOSITES, find_operator
from opconform.capturing.patches import noticing_processes, replaced, uncompiled
from opconform.capturing.places import current_place
from opconform.capturing.tensors import OtherDtype, Unreadable, is_rewritten, plain_tensor, wrappers
from opconform.capturing.uncovered import operator_name
from opconform.cases.model import Arguments
from opconform.custom.files import HOMES
from opconform.errors import CaseError, describe_error
from opconform.intercept import torch_name
from opconform.intercept.spellings import Found
from opconform.numerics.precision import HALVES

#: They give up their fused inference path, and so round differently, under any function mode.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUSED_PARTS = (*_FUSED, nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.LayerNorm, nn.Dropout)
_FUSED_PARTS += (nn.ModuleList, nn.ReLU, nn.GELU)  # type: ignore[assignment]

_PROCESSES = "any calls in the processes that the program started; use opconform.capture() inside them"
_THREADS = "any calls in the threads that started before the capture"


class Watch(TorchFunctionMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self.uncovered: Counter[str] = Counter()
        #: Calls of our operators that could not be recorded, by cause.
        self.missed: Counter[str] = Counter()
        #: Where the program may have made calls that no mode can see.
        self.unwatched: set[str] = set()
        self._process: int | None = None
        #: The threads whose calls a `_Kernels` sees just now.
        self._beneath: set[int] = set()

    @property
    def active(self) -> bool:
        """Not once it has ended, which threads and hooks may outlive, nor in a forked child."""
        return self._process == os.getpid()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self._is_watching() or _is_torchs_own(func, types):
            return func(*args, **kwargs)
        found = self.find(func, args, kwargs)
        if found is None:
            if getattr(func, "__name__", None) in COMPOSITES:
                return self._at_kernels(func, *args, **kwargs)
            return func(*args, **kwargs)
        tensors = _tensors(found[1]).values()
        if any(map(is_rewritten, tensors)):
            if torch.is_grad_enabled() and any(layer.requires_grad for each in tensors for layer in wrappers(each)):
                self.missed[f"{found[0]} backward: torch.func differentiates it under vmap"] += 1
            return self._at_kernels(func, *args, **kwargs)
        result, await_backward = self.record(*found, partial(func, *args, **kwargs))
        await_backward()
        return result

    def _is_watching(self) -> bool:
        return self.active and threading.get_ident() not in self._beneath

    def find(self, func: Any, args: Sequence[Any], kwargs: Arguments) -> Found | None:
        """Our operator and its arguments. Any other call is counted."""
        with suppress(Exception):  # an odd callable or argument is the program's own business
            try:
                if found := find_operator(func, args, kwargs):
                    return found
            except CaseError as error:
                self.missed[f"{torch_name(func)}: {error}"] += 1
                return None
            if isinstance(func, torch._ops.HigherOrderOperator):
                self.unwatched.add(f"any calls inside {func.name()}")
            elif name := operator_name(func):
                self.uncovered[name] += 1
        return None

    def record(self, op: str, args: Arguments, run: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
        """The result of `run`, and what to call once autograd has given that result its node."""
        tensors = _tensors(args)
        wrt = tuple(name for name, tensor in tensors.items() if torch.is_grad_enabled() and tensor.requires_grad)
        place = current_place()

        def note(output: Tensor | None = None) -> Visit | None:
            with self._aside(op):
                plain = {name: plain_tensor(tensor) for name, tensor in tensors.items()}
                ran = plain if output is None else _as_cast(op, plain, output)
                return self.ledger.forward(op, {**args, **ran}, place, wrt)
            return None

        # Before the call, in case it crashes; but only the result tells what autocast made of the dtypes.
        autocast = any(map(_is_autocast, tensors.values()))
        visit = None if autocast else note()
        try:
            result = run()
        except Exception as error:
            if visit := note() if autocast else visit:
                self.ledger.raised(visit, describe_error(error, 200))
            raise
        output = result[0] if isinstance(result, tuple) else result
        visit = note(output) if autocast else visit

        def await_backward() -> None:
            if visit and wrt:
                with self._aside(op):
                    on_backward(output, tensors, partial(self._aside, f"{op} backward"), partial(self._heard, visit))

        return result, await_backward

    def _heard(self, visit: Visit, gradient: Tensor, wrt: tuple[str, ...]) -> None:
        if self.active:
            self.ledger.backward(visit._replace(wrt=wrt), gradient)

    @contextmanager
    def _aside(self, op: str) -> Iterator[None]:
        """For capture's own work, which the program's modes must not see and whose errors must not reach it."""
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
            self.missed[f"{op}: {error if isinstance(error, Unreadable) else describe_error(error, 150)}"] += 1

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """A function mode holds for one thread, in Python and outside backward passes. This extends it."""
        if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
            self.unwatched.add(_THREADS)
        with ExitStack() as stack:
            self._process = os.getpid()
            stack.callback(setattr, self, "_process", None)
            stack.enter_context(replaced(threading.Thread, "start", self._in_new_thread))
            stack.enter_context(replaced(torch.autograd, "_engine_run_backward", self._in_backward))
            for kind in _FUSED:
                stack.enter_context(replaced(kind, "__call__", self._around_fused))
            for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
                stack.enter_context(replaced(script, "__call__", self._in_script))
            stack.enter_context(noticing_processes(partial(self.unwatched.add, _PROCESSES)))
            stack.enter_context(uncompiled())
            stack.enter_context(self)
            yield

    def _in_script(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self in _get_current_function_mode_stack() and self._is_watching() and not torch._C._is_tracing():
            return self._at_kernels(call, *args, **kwargs)
        return call(*args, **kwargs)

    def _at_kernels(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a call whose inside no function mode can see."""
        kernels = _Kernels(self)
        self._beneath.add(threading.get_ident())
        try:
            with kernels:
                return call(*args, **kwargs)
        finally:
            self._beneath.remove(threading.get_ident())
            kernels.settle()

    def _in_new_thread(self, start: Callable[..., Any], thread: threading.Thread) -> None:
        run = thread.run

        def watched() -> None:
            vars(thread).pop("run", None)  # an outer capture may have done so
            with self:
                run()

        thread.run = watched  # type: ignore[method-assign]
        start(thread)

    def _in_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Checkpointing and custom functions call operators from there."""
        if self in _get_current_function_mode_stack():
            return run(*args, **kwargs)
        with self:
            return run(*args, **kwargs)

    def _around_fused(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_ours = _get_current_function_mode_stack()[-1:] == [self]
        if not is_ours or module.training or not all(type(each) in _FUSED_PARTS for each in module.modules()):
            return call(module, *args, **kwargs)
        self.uncovered[f"nn.{type(module).__name__}"] += 1
        with _pop_mode_temporarily():
            return call(module, *args, **kwargs)


class _Kernels(TorchDispatchMode):
    """Sees calls as the kernels get them: after vmap, autocast and autograd, with composites taken apart."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch
        self._await_backward: Callable[[], None] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.settle()
        run = partial(func, *args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():  # the program's function modes never saw these calls
            found = self._watch.find(func, args, kwargs or {})
            if found is None:
                return run()
            result, self._await_backward = self._watch.record(*found, run)
            return result

    def settle(self) -> None:
        """By the next call the last result has its node, and no in-place operator has replaced it yet."""
        waiting, self._await_backward = self._await_backward, None
        if waiting:
            waiting()


def _tensors(args: Arguments) -> dict[str, Tensor]:
    return {name: value for name, value in args.items() if isinstance(value, Tensor)}


def _is_torchs_own(func: Any, types: Sequence[type]) -> bool:
    """A tracer's call, or a step of a built-in backward pass that a device runs through Python."""
    is_step = isinstance(func, torch._ops.OpOverload) and torch._C._current_graph_task_id() != -1
    return is_step or torch._C._is_tracing() or any(issubclass(each, torch.fx.Proxy) for each in types)


def _is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _as_cast(op: str, tensors: dict[str, Tensor], output: Tensor) -> dict[str, Tensor]:
    """Autocast gives all tensors the output's dtype. Norms and users' own kernels also run uncast on mixed dtypes."""
    may_mix = op.endswith("_norm") or (op in HOMES and not hasattr(torch.ops.aten, op))
    if may_mix and output.dtype in HALVES and output.dtype == next(iter(tensors.values())).dtype:
        return tensors
    return {name: tensor.to(output.dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
