"""Finds the inputs that prove little: constant ones, and memory that was never written."""

from __future__ import annotations

from torch import Tensor

from opconform.compat import blanks
from opconform.compat.model import StrictFinding
from opconform.compat.strict.bounds import JudgedCall
from opconform.compat.values import in_backward


class InputAudit:
    """Looks at the inputs of one test's calls."""

    def __init__(self) -> None:
        #: Each with the number of the call's result, or None for one that a gradient went through.
        self._uninitialised: list[tuple[StrictFinding, int | None]] = []
        self._constant: dict[str, StrictFinding] = {}
        #: Operators that were given varied values at least once.
        self._varied: set[str] = set()
        self._numbers: set[int] = set()

    def forward(self, judged: JudgedCall, number: int) -> None:
        self._numbers.add(number)
        op, (name, values) = judged.call.op, next(iter(judged.inputs.items()))
        if self._holds_uninitialised(judged, judged.inputs, number) or values.numel() < 2:
            return
        if not _is_constant(values):
            self._varied.add(op)
            return
        if in_backward():  # a gradient of ones is usual
            return
        message = f"every element of {op}'s {name} is {values.flatten()[0].item():g}"
        message += ", so a kernel that reads the wrong elements passes"
        self._constant.setdefault(op, StrictFinding(judged.place, "constant input", message))

    def backward(self, judged: JudgedCall, incoming: Tensor) -> None:
        self._holds_uninitialised(judged, judged.inputs, None)
        if not (self._holds_uninitialised(judged, {"incoming gradient": incoming}, None) or _is_constant(incoming)):
            self._varied.add(judged.call.op)

    def _holds_uninitialised(self, judged: JudgedCall, operands: dict[str, Tensor], number: int | None) -> bool:
        for name, values in operands.items():
            if made := blanks.made_at(values):
                message = f"{judged.call.op}'s {name} is empty memory, made at {made} and never written"
                self._uninitialised.append((StrictFinding(judged.place, "uninitialised input", message), number))
                return True
        return False

    def findings(self, read: set[int]) -> list[StrictFinding]:
        """A call whose result the test ignores, while it reads others, is a warm-up and may have any input."""
        warm_ups = self._numbers - read if self._numbers & read else set()
        uninitialised = [finding for finding, number in self._uninitialised if number not in warm_ups]
        return uninitialised + [finding for op, finding in self._constant.items() if op not in self._varied]


def _is_constant(values: Tensor) -> bool:
    """A tensor full of NaN or of an infinity is there on purpose."""
    if values.numel() == 0:
        return False
    low, high = values.aminmax()
    return bool(low == high and low.isfinite())
