"""Tells a kernel that refuses a bad call, or lacks memory, from one that has a bug."""

from __future__ import annotations

import dis
import re

import torch

from opconform.engine.referee import Rejection
from opconform.engine.verdict import raised
from opconform.errors import describe_error
from opconform.results.model import Result, Status

#: No argument causes these, whoever raises them.
_BUGS = (NameError, AttributeError, ImportError, SyntaxError, RecursionError, MemoryError, OSError, SystemError)
#: A bad argument may cause these, and so may a bug.
_ACCIDENTS = (KeyError, ArithmeticError, StopIteration)
_ABOUT_DTYPES = re.compile(r"type|not implemented|not ?support|unsupport|half|float|bool", re.IGNORECASE)
_NO_MEMORY = re.compile(r"\b(CUDA|HIP|NPU|XPU|MPS)\b[\w :]{0,16} out of memory|_STATUS_ALLOC_FAILED|\bEL0004\b")


def judge_refusal(error: Exception, cpu: Rejection) -> Result:
    """The verdict on a `rejects(...)` call for which the kernel raised `error`."""
    if type(error).__name__ == cpu.kind:
        return Result(Status.PASS)
    meant = _is_from_a_raise_statement(error)
    if isinstance(error, _BUGS) or (isinstance(error, TypeError) and not meant):
        return raised(error, "\nThat is a bug in the kernel, and no refusal of the call")
    if isinstance(error, _ACCIDENTS) and not meant:
        return Result(Status.UNDECIDED, f"it met a {type(error).__name__}, which may be a refusal or a bug")
    return Result(Status.PASS)


def refuses_dtypes(error: Exception) -> bool:
    """For a call whose dtypes a kernel may refuse. Devices report their own troubles as a RuntimeError too."""
    if isinstance(error, RuntimeError):
        return bool(_ABOUT_DTYPES.search(describe_error(error)))
    return not isinstance(error, _BUGS)


def is_out_of_memory(error: Exception) -> bool:
    """Of a device's memory. MPS, cuDNN and CUDA's own calls say so in a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(describe_error(error)))
    )


def _is_from_a_raise_statement(error: Exception) -> bool:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
