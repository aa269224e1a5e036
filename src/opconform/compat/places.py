"""Tells the user's code from the libraries', to say where something happened."""

from __future__ import annotations

import os
import sys
import traceback
from functools import cache
from pathlib import Path
from threading import main_thread
from types import FrameType

import torch

from opconform import version
from opconform.compat.model import SourceLine

_LIBRARIES = tuple(os.path.dirname(str(module.__file__)) + os.sep for module in (os, torch, version))
_INSTALLED = {"site-packages", "dist-packages"}

#: The test file's full path, and the path as the user gave it.
given_names: dict[str, str] = {}


@cache
def is_users(file: str) -> bool:
    return file in given_names or not (file.startswith(("<", *_LIBRARIES)) or _INSTALLED & set(Path(file).parts))


def place_at(file: str, line: int | None) -> SourceLine:
    return SourceLine(given_names.get(file, file), line or 1)


def here() -> SourceLine:
    """The innermost line of the user's code. A thread that has none works for the main thread's."""
    frame = _users_frame(sys._getframe(1)) or _users_frame(sys._current_frames().get(main_thread().ident or 0))
    return place_at(frame.f_code.co_filename, frame.f_lineno) if frame else SourceLine("?", 0)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def users_traceback(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    return "\n".join(
        f"{place_at(frame.filename, frame.lineno)}: in {frame.name}\n    {frame.line}" for frame in frames[-8:]
    )
