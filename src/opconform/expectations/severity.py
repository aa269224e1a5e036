"""What an entry says of the way in which its cases fail, and of how badly."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from opconform.expectations.patterns import MESSAGE, WORSE
from opconform.results.error_text import telling_pattern
from opconform.results.model import OF_VALUES, Result, Status, Symptom

#: `max_error` is this many times the errors that were seen, for other data to fit.
HEADROOM = 4
#: Errors are of one size if the largest is at most this many times the median.
ALIKE = 3
#: The largest finite error. An entry with this `max_error` covers any, and still no NaN.
ANY_FINITE = 2.0
#: So many failures on each side of a gap in their errors are two kinds, and no outliers.
APART = 3
MOST_MESSAGES, MESSAGE_LENGTH = 8, 300
#: A few last places of each type. An error below that shows or not by the luck of the rounding.
_ROUNDING = {"f16": 4e-3, "bf16": 3e-2, "f32": 1e-6}


def is_flaky(result: Result) -> bool:
    return result.attempt is not None and result.symptom not in (Symptom.OVERWRITTEN, Symptom.MUTATION)


def is_marginal(result: Result) -> bool:
    """Whether it is so near its bound that it might pass on another run."""
    if result.symptom not in OF_VALUES or result.worst is None:
        return False
    if result.worst.bound == 0 and result.status is Status.WRONG:  # an exact result has no rounding to be lucky with
        return False
    near = abs(result.worst.got - result.worst.expected) < 4 * result.worst.bound
    return near or result.status is Status.IMPRECISE or result.relative_error < _ROUNDING.get(result.dtype, 0)


def is_sure(result: Result) -> bool:
    """Whether the case would fail on other data too."""
    few = result.symptom in OF_VALUES and (result.wrong or 0) < 4
    return not (few or is_marginal(result) or is_flaky(result))


def size_class(result: Result) -> int:
    return sum(result.relative_error > limit for limit in (1e-4, 0.05, ANY_FINITE))


def lie_apart(smaller: Result, larger: Result) -> bool:
    """Whether a limit with headroom fits between their errors, and still rules out a gross one."""
    if smaller.symptom not in OF_VALUES:
        return False
    return _rounded_up(smaller.relative_error) < min(larger.relative_error / 2, ANY_FINITE)


def way_of(failures: Sequence[Result]) -> dict[str, Any]:
    """`status`, `symptom` and `tensor`, for failures of one kind."""
    statuses, symptoms = {each.status for each in failures}, {each.symptom for each in failures}
    if any(is_marginal(each) or (each.dtype in ("f16", "bf16") and size_class(each) < 2) for each in failures):
        # On other data a small error may or may not be put down to a lower precision. `max_error` limits both.
        statuses |= {Status.WRONG, Status.IMPRECISE} if symptoms & {*OF_VALUES} else set()
    if symptoms & {*OF_VALUES}:
        symptoms = {None}  # `max_error` says as much
    tensors = {name for each in failures for name in (each.tensor, *(each.also or ()))}
    way: dict[str, set[Any]] = {"status": statuses, "symptom": symptoms, "tensor": tensors}
    return {key: one_or_many(sorted(map(str, names))) for key, names in way.items() if all(names)}


def limits_of(failures: Sequence[Result]) -> dict[str, Any]:
    """`message`, `max_error` and `varies`; and `worse`, still to be counted, where some errors lie far out."""
    limits: dict[str, Any] = {}
    if all(each.status is Status.ERROR for each in failures):
        limits[MESSAGE] = one_or_many(_messages(failures))
    if all(each.symptom in OF_VALUES for each in failures):
        errors = sorted(each.relative_error for each in failures)
        median, common = errors[len(errors) // 2], errors[math.ceil(0.95 * len(errors)) - 1]
        if common > 30 * median and size_class(min(failures, key=lambda each: abs(each.relative_error - median))) < 2:
            common = 10 * median  # a minority of gross errors must not make room for the rest to become gross
        limits["max_error"] = _rounded_up(common)
        spread_out = limits["max_error"] < ANY_FINITE and errors[-1] > ALIKE * median
        may_stray = spread_out or (math.isfinite(limits["max_error"]) and any(map(is_marginal, failures)))
        if errors[-1] > limits["max_error"] or may_stray:
            limits[WORSE] = 0
    if any(is_flaky(each) or is_marginal(each) or each.status in (Status.CRASH, Status.TIMEOUT) for each in failures):
        limits["varies"] = True
    return limits


def _rounded_up(error: float) -> float:
    """With headroom, and to one digit."""
    if not HEADROOM * error < 0.5:
        return ANY_FINITE if math.isfinite(error) else math.inf
    step = 10.0 ** math.floor(math.log10(HEADROOM * error or 1e-16))
    return float(f"{max(math.ceil(HEADROOM * error / step), 1) * step:.1g}")


def _messages(failures: Sequence[Result]) -> list[str]:
    texts = {telling_pattern(each.message, MESSAGE_LENGTH) for each in failures}
    if len(texts) <= MOST_MESSAGES:
        return sorted(texts)
    if len({len(text.split()) for text in texts}) == 1:
        return [" ".join(words[0] if len(set(words)) == 1 else "*" for words in zip(*map(str.split, texts)))]
    shared = takewhile(lambda words: len(set(words)) == 1, zip(*map(str.split, texts)))
    return [" ".join(words[0] for words in shared) + " *"]


def one_or_many(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
