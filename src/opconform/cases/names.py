"""The names of a call's tensors beside its arguments, and of what a kernel gives back. They are stored in results.

output, indices, output.NAME   the first result, a result named indices, and any other result
input, weight, tensors[0]      an argument, or the gradient of that argument
gradient, gradient.NAME        the incoming gradient of the first result, and of another
direction.NAME                 in grad(grad(...)), what the gradient of NAME is multiplied by
second.NAME                    the derivative of the sum of those products by NAME
"""

from __future__ import annotations

import re

OUTPUT, INDICES, GRADIENT = "output", "indices", "gradient"
#: The parameter that takes a tensor for the result to be written into.
OUT = "out"
_DIRECTION, _SECOND = "direction.", "second."


def result_name(declared: str, position: int) -> str:
    if position == 0:
        return OUTPUT
    return declared if declared == INDICES else f"{OUTPUT}.{declared}"


def is_result(name: str | None) -> bool:
    """As opposed to a derivative."""
    return name == INDICES or (name or "").partition(".")[0] == OUTPUT


def incoming_name(result: str) -> str:
    return GRADIENT if result == OUTPUT else f"{GRADIENT}.{result.rpartition('.')[2]}"


def direction_name(tensor: str) -> str:
    return _DIRECTION + tensor


def second_name(tensor: str) -> str:
    return _SECOND + tensor


def is_second(name: str) -> bool:
    return name.startswith(_SECOND)


def differentiated_by(derivative: str) -> str:
    """The tensor whose shape and dtype a first or second derivative has."""
    return derivative.removeprefix(_SECOND)


def member_name(parameter: str, position: int) -> str:
    """Of one tensor in a tuple."""
    return f"{parameter}[{position}]"


def parameter_of(tensor: str) -> str:
    return tensor.partition("[")[0]


def variable_name(name: str) -> str:
    """`name` as a Python identifier."""
    return re.sub(r"[.\[]", "_", name).replace("]", "")


def result_label(name: str) -> str:
    """How a report speaks of a result or a derivative."""
    if is_result(name):
        return name.replace(".", " ")
    if is_second(name):
        tensor = differentiated_by(name)
        is_incoming = tensor.partition(".")[0] == GRADIENT
        return f"second derivative by {'the incoming ' + tensor if is_incoming else tensor}"
    return f"gradient of {name}"
