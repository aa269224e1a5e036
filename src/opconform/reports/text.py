"""Wording that every report shares."""

from __future__ import annotations

import math
import re
import shlex

from opconform.results.model import Result, Worst
from opconform.results.run_info import RunInfo

SIMULATED = "The NPU was simulated: this run proves nothing about Ascend hardware."

# Control characters, direction overrides, and what XML cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """A kernel's or a user's text, with each character that could steer a terminal or break a file spelled out."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe_worst(worst: Worst) -> str:
    """With as many digits as it takes to tell the two values apart."""
    got, expected = str(worst.got), str(worst.expected)
    if isinstance(worst.got, float) or isinstance(worst.expected, float):
        digits = next((n for n in range(6, 17) if f"{worst.got:.{n - 1}g}" != f"{worst.expected:.{n - 1}g}"), 17)
        got, expected = f"{worst.got:.{digits}g}", f"{worst.expected:.{digits}g}"
    bound = f" ± {worst.bound:.2g}" if worst.bound else " exactly"
    return f"at {list(worst.index)}: got {got}, expected {expected}{bound}"


def describe_failure(result: Result) -> str:
    """The reason, and the worst element if there is one."""
    reason = result.reason or str(result.status)
    return printable(reason if result.worst is None else f"{reason}\nworst {describe_worst(result.worst)}")


def rerun_command(case: str, info: RunInfo) -> str:
    # Case lines quote text with apostrophes, so double quotes read better where the shell allows them.
    quoted = f'"{case}"' if "'" in case and not re.search(r'["$`\\!]', case) else shlex.quote(case)
    return printable(f"opconform run {quoted} {shlex.join(['--backend', info.backend, *info.rerun_options])}")


def failure_note(result: Result) -> str:
    return f"{result.status.upper()}  {printable(result.case)}\n{describe_failure(result)}"


def error_share(result: Result) -> str:
    error = result.relative_error
    return "NaN or infinity" if math.isinf(error) else f"{100 * error:.3g}%" if error >= 1e-4 else f"{error:.1e}"
