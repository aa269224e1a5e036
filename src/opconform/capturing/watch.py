"""Sees a program's torch calls, and leaves what they compute alone."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from opconform.capturing.ledger import Ledger, Visit
from opconform.capturing.places import current_place
from opconform.capturing.uncovered import operator_name
from opconform.cases.model import Arguments
from opconform.errors import CaseError, describe_error
from opconform.intercept import recognise
from opconform.numerics.precision import HALVES

#: They give up their fused inference path, and so round differently, under any function mode.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUSED_PARTS = (*_FUSED, nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.LayerNorm, nn.Dropout)
_FUSED_PARTS += (nn.ModuleList, nn.ReLU, nn.GELU)  # type: ignore[assignment]


class Watch(TorchFunctionMode):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self.uncovered: Counter[str] = Counter()
        #: Calls of our operators that could not be recorded, by cause.
        self.missed: Counter[str] = Counter()
        self._process: int | None = None

    @property
    def active(self) -> bool:
        """Not once it has ended, which threads and hooks may outlive, nor in a forked child."""
        return self._process == os.getpid()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.active or _is_torchs_own(func):
            return func(*args, **kwargs)
        found = None
        with suppress(Exception):  # an odd callable or argument is the program's own business
            found = recognise(func, args, kwargs)
            if found is None and (name := operator_name(func)):
                self.uncovered[name] += 1
        if found is None:
            return func(*args, **kwargs)
        return self._record(*found, lambda: func(*args, **kwargs))

    def _record(self, op: str, args: Arguments, run: Callable[[], Any]) -> Any:
        tensors = {name: value for name, value in args.items() if isinstance(value, Tensor)}
        wrt = tuple(name for name, tensor in tensors.items() if torch.is_grad_enabled() and tensor.requires_grad)
        place, visit = current_place(), None
        # Before the call, in case it crashes; but only the result tells what autocast made of the dtypes.
        autocast = _is_autocast(next(iter(tensors.values())))
        if not autocast:
            with self._aside(op):
                visit = self.ledger.forward(op, args, place, wrt)
        try:
            result = run()
        except Exception as error:
            if visit:
                self.ledger.raised(visit, describe_error(error, 200))
            raise
        output = result[0] if isinstance(result, tuple) else result
        with self._aside(op):
            if autocast:
                visit = self.ledger.forward(op, {**args, **_as_cast(op, tensors, output)}, place, wrt)
            if visit and wrt:
                self._await_backward(visit, output, list(tensors.values()))
        return result

    def _await_backward(self, visit: Visit, output: Tensor, inputs: list[Tensor]) -> None:
        shape, base = output.shape, output._base
        # An in-place change of a view cuts the view's own node out of the graph.
        is_fresh = base is not None and not any(base is each or base is each._base for each in inputs)
        held = base if base is not None and is_fresh and base.squeeze().shape == output.squeeze().shape else output
        position = held.output_nr

        def hook(gradients: Sequence[Tensor | None]) -> None:
            if self.active and (gradient := gradients[position]) is not None:
                with self._aside(f"{visit.entry.call.op} backward"):
                    self.ledger.backward(visit, gradient if gradient.shape == shape else gradient.reshape(shape))

        if held.grad_fn is not None:
            held.grad_fn.register_prehook(hook)

    @contextmanager
    def _aside(self, op: str) -> Iterator[None]:
        """For capture's own work, which the program's modes must not see and whose errors must not reach it."""
        try:
            with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
                yield
        except CaseError as error:
            self.uncovered[f"{op} {error}"] += 1
        except Exception as error:
            self.missed[f"{op}: {describe_error(error, 150)}"] += 1

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """A function mode holds for one thread and outside backward passes. This extends it."""
        with ExitStack() as stack:
            self._process = os.getpid()
            stack.callback(setattr, self, "_process", None)
            stack.enter_context(_replaced(threading.Thread, "start", self._in_new_thread))
            stack.enter_context(_replaced(torch.autograd, "_engine_run_backward", self._in_backward))
            for kind in _FUSED:
                stack.enter_context(_replaced(kind, "__call__", self._around_fused))
            stack.enter_context(_uncompiled())
            stack.enter_context(self)
            yield

    def _in_new_thread(self, start: Callable[..., Any], thread: threading.Thread) -> None:
        run = thread.run

        def watched() -> None:
            del thread.run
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


@contextmanager
def _replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the original as its first argument."""
    original, was_own = getattr(owner, name), name in vars(owner)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if getattr(owner, name) is replacement:  # otherwise someone has wrapped it in turn, and it must stay
            setattr(owner, name, original) if was_own else delattr(owner, name)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code makes no calls to see. The compiler is slow to import, so it is left alone until it is used."""
    with ExitStack() as stack:

        def compile_nothing(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            return original(*args, **kwargs)

        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            stack.enter_context(_replaced(torch, "compile", compile_nothing))
        yield


def _is_torchs_own(func: Any) -> bool:
    """A tracer's call, or a step of a built-in backward pass that a device runs through Python."""
    is_step = isinstance(func, torch._ops.OpOverload) and torch._C._current_graph_task_id() != -1
    return is_step or torch._C._is_tracing()


def _is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _as_cast(op: str, tensors: dict[str, Tensor], output: Tensor) -> dict[str, Tensor]:
    """Autocast gives all tensors the output's dtype. Only group norm also runs uncast on mixed dtypes."""
    if op == "group_norm" and output.dtype in HALVES and output.dtype == tensors["input"].dtype:
        return tensors
    return {name: tensor.to(output.dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
