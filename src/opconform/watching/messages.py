"""What a watched program tells its supervisor. The tensors themselves travel as .npy files. No torch."""

from __future__ import annotations

from typing import NamedTuple

from opconform.cases.model import Call, TensorSpec


class DeviceInUse(NamedTuple):
    """The first call on a device is preceded by this."""

    backend: str
    description: str
    simulated: bool


class Began(NamedTuple):
    """The program starts a forward or a backward pass. The call's `data` fills are in the folder named `number`."""

    number: int
    call: Call
    backend: str
    module: str | None
    line: str
    step: int
    #: For a backward pass: the number of its forward pass, whose files it needs too.
    forward: int | None = None


class Ended(NamedTuple):
    number: int
    #: What the program got, by name. Empty if another backend is to make the call, and None if there is no result.
    results: dict[str, TensorSpec] | None


class Forgotten(NamedTuple):
    """No backward pass of these calls can come any more."""

    numbers: list[int]


class NotJudged(NamedTuple):
    """All that the program has run so far and that cannot be judged."""

    #: Operators that opconform lacks.
    uncovered: list[str]
    others: list[str]


class MayGoOn(NamedTuple):
    """The program waits for an answer, which comes once few enough of its calls are waiting to be judged."""
