"""Reads results that earlier versions stored. They gave some facts only as English, in `reason`.

This is the only place that takes a `reason` apart. Its texts are those that were stored, and so must never change.
"""

from __future__ import annotations

import re

from opconform.results.model import Result, Status

_CALL_AND_RUN = re.compile(r"^call \d+ of \d+: |, on run \d+ of the same call.*$", re.DOTALL)
_LAST_OUTPUT = "; its last output:\n"
_STRAY_CRASH = "\nThe last case does not fail alone: the crash depends on luck, or on this worker's earlier cases"
_LEAK = "\nThe case passes in a new process: this worker's earlier cases left memory in use"
_ALLOW = re.compile(r"\(--allow ([^)]+)\)")
_EXCEPTION = re.compile(r"(?:the result could not be judged: )?(\w+)(?::|$)", re.MULTILINE)
_NO_BACKWARD = "no backward pass"


def migrate(result: Result) -> Result:
    """Fills in the fields that a stored result lacks, and returns it. A result that has them stays as it is."""
    if result.reason is None:
        return result
    if result.message == result.reason:
        result.message = _message(result.reason, result.status)
    if result.status is Status.CRASH:
        result.is_stray_crash |= result.reason.endswith(_STRAY_CRASH)
    elif result.status is Status.IMPRECISE and result.precision is None:
        result.precision = _first_group(_ALLOW.search(result.message))
    elif result.status is Status.ERROR and result.exception is None:
        result.exception = _first_group(_EXCEPTION.match(result.message))
    elif result.status is Status.UNSUPPORTED:
        result.lacks_backward |= result.message.startswith(_NO_BACKWARD)
    return result


def _message(reason: str, status: Status) -> str:
    if status in (Status.CRASH, Status.TIMEOUT):
        return reason.removesuffix(_STRAY_CRASH).partition(_LAST_OUTPUT)[0]
    return _CALL_AND_RUN.sub("", reason.removesuffix(_LEAK))


def _first_group(match: re.Match[str] | None) -> str | None:
    return match[1] if match else None
