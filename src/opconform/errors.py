"""Errors that are the user's to fix. The command line prints them without a traceback and exits with 2."""

from collections.abc import Iterable
from difflib import get_close_matches

#: The exit status after Ctrl-C.
INTERRUPTED = 130


class UsageError(Exception):
    """Bad input. The message names the cause."""


class CaseError(UsageError):
    """A case line that cannot be read, or that describes no valid call."""


class BackendUnavailable(UsageError):
    """A backend that cannot start here."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one, or else all of them."""
    choices = list(known)
    nearest = get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"


def describe_error(error: BaseException, limit: int = 2000) -> str:
    """An exception as `Type: message`, even if its own `__str__` is broken."""
    try:
        message = str(error).strip()
    except Exception:
        message = "(its message cannot be printed)"
    if len(message) > limit:
        message = f"{message[: limit // 2]} ... {message[-limit // 2 :]}"  # the cause may come last
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
