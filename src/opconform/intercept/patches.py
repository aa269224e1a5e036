"""What a watcher changes in torch and in the standard library while it watches."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

import torch

#: A command that may run torch, unlike the `git` or `uname` that libraries call.
_RUNS_PYTHON = re.compile(r"\b(python[\d.]*|torchrun|accelerate|deepspeed)(\s|$|')|\.(py|sh)\b")


@contextmanager
def replaced(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the `with` block, `owner.name` calls `wrapper`, which gets the original as its first argument."""
    own = vars(owner).get(name)
    original = getattr(owner, name)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if own is not None:
            return wrapper(original, *args, **kwargs)
        # An inherited method is looked up each time: torch.fx swaps Module.__call__ while it traces.
        return wrapper(getattr(super(owner, type(args[0])), name), *args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if getattr(owner, name) is replacement:  # otherwise someone has wrapped it in turn, and it must stay
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code makes no calls to see. The compiler is slow to import, so it is left alone until it is used."""
    with ExitStack() as stack:

        def compile_nothing(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            return original(*args, **kwargs)

        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            stack.enter_context(replaced(torch, "compile", compile_nothing))
        yield


@contextmanager
def noticing_processes(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` for each new process that may run torch."""

    def start(original: Callable[..., Any], /, *args: Any) -> Any:
        notice()
        return original(*args)

    def command(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if _RUNS_PYTHON.search(str([each for each in given if isinstance(each, (str, bytes, list, tuple))])):
            notice()
        return original(*args, **kwargs)

    with (
        replaced(os, "fork", start),
        replaced(BaseProcess, "start", start),
        replaced(os, "system", command),
        replaced(subprocess.Popen, "__init__", command),
    ):
        yield
