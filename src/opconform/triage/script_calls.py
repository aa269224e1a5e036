"""How a repro script spells a call."""

from __future__ import annotations

from opconform.cases.model import Call
from opconform.ops.invoke import Kernel, split_arguments
from opconform.triage.script_inputs import source_of


class _Name(str):
    """Source, among values."""

    def __repr__(self) -> str:
        return str(self)


def invocation_source(function: str, call: Call, tensors: dict[str, str], kernel: Kernel | None = None) -> str:
    """`tensors` holds each tensor's source. The arguments are passed as `kernel` takes them, or else as torch does."""
    arguments = {**call.args, **{name: _Name(tensors[name]) for name in call.tensors}}
    positional, keywords = split_arguments(call.op, arguments, kernel)
    parts = [*map(source_of, positional), *(f"{name}={source_of(value)}" for name, value in keywords.items())]
    return f"{function}({', '.join(parts)})"
