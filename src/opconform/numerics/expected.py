"""What counts as a right answer for one result tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from opconform.numerics.precision import Bound, Precision

ErrorBound = Callable[[Precision], Bound]


@dataclass
class Expected:
    """Everything but `exact` is lazy: most results pass the cheapest test, and the rest is never computed."""

    #: The reference's result.
    exact: Tensor
    #: How far each element may stray, before rounding. None asks for equality; infinity accepts anything.
    error: ErrorBound | None = None
    #: A cheaper bound that is nowhere above `error`.
    quick: ErrorBound | None = None
    #: A ceiling for the root mean square error on independent data.
    typical: ErrorBound | None = None
    #: Where there are several right answers: the expectation nearest to a result that missed this one.
    otherwise: Callable[[Tensor, Precision], Expected] | None = None
    #: Why a result that misses this expectation may still be right.
    undecided: str | None = None
    #: Where the kernel's other results decide what is right, as a sort's indices decide its gradient: the expectation
    #: that takes the place of this one, given all of the kernel's results by name.
    given: Callable[[dict[str, Tensor]], Expected] | None = None


#: What is expected of each result and derivative of a call, by name.
Bounds = dict[str, Expected]
