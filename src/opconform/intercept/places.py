"""Where a call came from. Read from the Python stack, so that no module needs a hook."""

from __future__ import annotations

import os
import sys
from types import FrameType
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module

_LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
#: Each module's name within the outermost module that it last ran under, with that module's id.
_names: WeakKeyDictionary[Module, tuple[int, str]] = WeakKeyDictionary()


def current_place() -> str:
    """`Model.layer1.0.conv1`, or `train.py:12` outside any module."""
    running: list[Module] = []
    line = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        # torch's own frames only: before Python 3.13, reading a frame's locals keeps its tensors alive.
        if code is Module._call_impl.__code__ and "_orig_mod" not in (module := frame.f_locals["self"])._modules:
            running.append(module)  # not the wrapper that torch.compile adds
        if line is None and not code.co_filename.startswith(_LIBRARIES):
            line = f"{os.path.basename(code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return _name(running) if running else line or "torch"


def _name(running: list[Module]) -> str:
    inner = running[0]
    for outer in reversed(running):
        try:
            if _names.get(inner, (0,))[0] != id(outer):
                for path, module in outer.named_modules():
                    _names[module] = id(outer), ".".join(filter(None, (_kind(outer), path)))
            if _names[inner][0] == id(outer):
                return _names[inner][1]
        except (KeyError, TypeError):  # not a part of this module, or a class that cannot be hashed
            continue
    return _kind(inner)


def _kind(module: Module) -> str:
    return str(module.original_name) if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
