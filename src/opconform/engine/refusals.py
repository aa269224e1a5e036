"""Tells a kernel that refuses a bad call from one that would have raised on any call."""

from __future__ import annotations

import dis

from opconform.engine.referee import Rejection
from opconform.engine.verdict import Verdict
from opconform.errors import describe_error
from opconform.results.model import Status

#: No argument causes these, whoever raises them.
_BUGS = (NameError, AttributeError, ImportError, SyntaxError, RecursionError, MemoryError, OSError, SystemError)
#: A bad argument may cause these, and so may a bug.
_ACCIDENTS = (KeyError, ArithmeticError, StopIteration)


def judge_refusal(error: Exception, cpu: Rejection) -> Verdict:
    """The verdict on a `rejects(...)` call for which the kernel raised `error`."""
    if type(error).__name__ == cpu.kind:
        return Verdict()
    meant = _is_from_a_raise_statement(error)
    if isinstance(error, _BUGS) or (isinstance(error, TypeError) and not meant):
        return Verdict(
            Status.ERROR, f"{describe_error(error)}\nThat is a bug in the kernel, and no refusal of the call"
        )
    if isinstance(error, _ACCIDENTS) and not meant:
        return Verdict(Status.UNDECIDED, f"it met a {type(error).__name__}, which may be a refusal or a bug")
    return Verdict()


def _is_from_a_raise_statement(error: Exception) -> bool:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
