"""torch's other names for an operator. Its own name needs no entry, since that follows from its declaration."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from opconform.cases.model import Arguments
from opconform.declaration.registry import get_operator

#: An operator's name, and its arguments by name.
Found = tuple[str, Arguments]
#: Takes the arguments of a torch function. It raises `TypeError` where no call of our operator does the same.
Translate = Callable[..., Found]


@dataclass(frozen=True)
class Spellings:
    """A family's `spellings.py` holds one, as `SPELLINGS`. Functions go by the last part of their names."""

    #: A regular expression for torch's functions, covered or not, that a torch_npu test calls only to test them.
    relatives: str = ""
    #: Functions that `torch.nn.functional` defines in Python.
    functional: Mapping[str, Translate] = field(default_factory=dict)
    #: Functions of `torch`, `torch._C._nn`, `torch.linalg`, `torch.special`, `torch.ops.aten` and `torch_npu`, and
    #: methods of `Tensor`, Python's operators among them.
    native: Mapping[str, Translate] = field(default_factory=dict)
    #: Methods of `Tensor` whose arguments differ from those of the function with their name, such as `where`.
    methods: Mapping[str, Translate] = field(default_factory=dict)
    #: Native functions that return more than the operator does. They are captured, but never given to a backend.
    with_extras: Mapping[str, Translate] = field(default_factory=dict)
    #: Functions that torch writes in Python on top of the family's operators.
    composites: Collection[str] = ()
    #: Operators of `torch.nn.functional` that a function mode sees only as the one that they call.
    hidden: Collection[str] = ()


class NoComputation(Exception):
    """A spelling raises it for a call that only makes a view or returns its tensor, such as `x[1:]`."""


def bound(op: str, /, *args: Any, **kwargs: Any) -> Found:
    return op, get_operator(op).bind(args, kwargs)
