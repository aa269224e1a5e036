"""The one mechanism by which opconform sees the torch calls of someone else's code."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opconform.intercept.patches import replaced

_STARTS_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


class _PendingBackward(threading.local):
    #: Whether the next backward pass on this thread is the watched code's, and not one of opconform's.
    is_watched = False


class Watcher(TorchFunctionMode):
    """A function mode that follows the watched code into new threads and into backward passes.

    torch applies a mode to one thread only, and takes it away while the mode handles a call, `backward()` included.
    A subclass says in `__torch_function__` what it does with a call, and gives the others to `pass_on`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pending_backward = _PendingBackward()

    @contextmanager
    def everywhere(self) -> Iterator[None]:
        """Watch the code inside the `with` block, and the threads that it starts."""
        with (
            replaced(threading.Thread, "start", self._start_thread),
            replaced(torch.autograd, "_engine_run_backward", self._run_backward),
            self,
        ):
            yield

    def pass_on(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Make the call as it was written. If it starts a backward pass, that pass is watched too."""
        if not any(func is each for each in _STARTS_BACKWARD):
            return func(*args, **kwargs)
        self._pending_backward.is_watched = True
        try:
            return func(*args, **kwargs)
        finally:
            self._pending_backward.is_watched = False

    def _start_thread(self, start: Callable[..., Any], thread: threading.Thread) -> None:
        run = thread.run

        def run_watched() -> None:
            vars(thread).pop("run", None)  # breaks the reference cycle, unless another watcher has already
            with self:
                run()

        thread.run = run_watched  # type: ignore[method-assign]
        start(thread)

    def _run_backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Hooks, checkpoints and custom autograd functions call operators from inside a backward pass."""
        if not self._pending_backward.is_watched:
            return run(*args, **kwargs)
        self._pending_backward.is_watched = False
        with self:
            return run(*args, **kwargs)
