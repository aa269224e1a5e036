"""The statuses as the page tells them apart, worst first. A failure that is excused has a state of its own."""

from __future__ import annotations

from opconform.results.model import Result

#: For each: its classes in the style sheet, and what it means.
_TABLE = {
    "crash": ("fail fatal", "The kernel killed its process."),
    "timeout": ("fail fatal", "The kernel did not return in time."),
    "wrong": ("fail", "Wrong values, shape or dtype, or damage to memory."),
    "error": ("fail raised", "The kernel raised an exception."),
    "imprecise": ("fail rounded", "Outside its bound, but a lower precision explains it."),
    "invalid": ("fail raised", "The CPU rejects the case itself."),
    "known": ("known", "It failed as the expectations file says."),
    "inherited": ("inherited", "It failed as the baseline does."),
    "unsupported": ("unchecked", "Not checked: the backend has no such kernel."),
    "fallback": ("unchecked", "Not checked: the device ran it on the CPU."),
    "undecided": ("unchecked", "Not checked: no bound can tell right from wrong here."),
    "skipped": ("unchecked", "Not checked: it could not be run here."),
    "pass": ("pass", "Every element is within its bound."),
}
STATES = tuple(_TABLE)
TONES = {state: tone for state, (tone, _) in _TABLE.items()}
MEANINGS = {state: meaning for state, (_, meaning) in _TABLE.items()}
FAILING = tuple(state for state, tone in TONES.items() if tone.startswith("fail"))


def state_of(result: Result) -> str:
    return "known" if result.known is not None else "inherited" if result.inherited else result.status.value
